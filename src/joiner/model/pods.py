"""Pods as the API server stores them: after defaulting and admission.

Replicas share one `PodSpec` and one `Labels` object, so work can grow with shapes, not pods.
"""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from joiner.model.devices import Claims, ClaimSource, DeviceId, least_devices
from joiner.model.frozen import FrozenMap
from joiner.model.gangs import Membership
from joiner.model.labels import NO_LABELS, Labels
from joiner.model.marks import DO_NOT_DISRUPT
from joiner.model.requirements import NodeTerm, Selector
from joiner.model.resources import NO_RESOURCES, PODS, Resources
from joiner.model.taints import Taint, Toleration

DEFAULT_SCHEDULER = "default-scheduler"


class Role(StrEnum):
    INIT = "init"
    SIDECAR = "sidecar"  # an init container with restartPolicy Always
    APP = "app"


class Container(Struct, frozen=True, cache_hash=True):
    name: str
    requests: Resources = NO_RESOURCES
    limits: Resources = NO_RESOURCES
    role: Role = Role.APP


class HostPort(Struct, frozen=True):
    port: int
    protocol: str = "TCP"
    ip: str = "0.0.0.0"


class NodePreference(Struct, frozen=True):
    weight: int
    term: NodeTerm


class PodTerm(Struct, frozen=True, cache_hash=True):
    """A pod affinity or anti-affinity term, with its `matchLabelKeys` merged into the selector.

    Where the manifest names no namespace and no namespace selector, `namespaces` is the pod's own.
    """

    topology_key: str
    selector: Selector | None
    namespaces: frozenset[str] = frozenset()
    namespace_selector: Selector | None = None
    weight: int = 0  # 0: required; 1-100: preferred


class Spread(Struct, frozen=True, cache_hash=True):
    """A topology spread constraint, with its `matchLabelKeys` merged into the selector."""

    topology_key: str
    selector: Selector | None
    max_skew: int = 1
    required: bool = True  # False: ScheduleAnyway
    min_domains: int = 1
    honors_node_affinity: bool = True
    honors_taints: bool = False


class PodSpec(Struct, frozen=True, cache_hash=True, kw_only=True):
    containers: tuple[Container, ...]  # init containers and sidecars first, in start order
    requests: Resources  # what the scheduler counts: see `effective_requests`
    overhead: Resources = NO_RESOURCES
    pod_requests: Resources = NO_RESOURCES  # pod-level `spec.resources`
    pod_limits: Resources = NO_RESOURCES
    node_selector: Labels = NO_LABELS
    node_affinity: tuple[NodeTerm, ...] = ()  # any one must match; none: no constraint
    node_preferences: tuple[NodePreference, ...] = ()
    tolerations: tuple[Toleration, ...] = ()
    affinity: tuple[PodTerm, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    spreads: tuple[Spread, ...] = ()
    host_ports: tuple[HostPort, ...] = ()
    priority: int = 0
    priority_class: str = ""
    preempts: bool = True  # False: preemptionPolicy Never
    scheduler_name: str = DEFAULT_SCHEDULER
    scheduling_gates: tuple[str, ...] = ()
    termination_grace_s: int = 30
    management: bool = False  # OpenShift's workload partitioning puts it on the reserved CPUs
    local_disk: bool = False  # writes to an emptyDir or hostPath on the node's own disk
    unsupported: str | None = None  # what joiner can't model; it never places or moves such a pod
    bandwidth: Resources = NO_RESOURCES  # from its annotations, by the names in `model.bandwidth`
    io_max: FrozenMap[str, str] = FrozenMap()  # its disk limits, by a placeholder for each disk
    claim_sources: tuple[ClaimSource, ...] = ()  # its `resourceClaims`
    claims: Claims = ()  # what those ask for, once they are looked up

    @property
    def shared_claims(self) -> list[str]:
        """The ResourceClaims that it names, and that other pods may name too."""
        return [each.shared_as for each in self.claims if each.shared_as]

    @property
    def needs(self) -> Resources:
        """What joiner plans for: what the scheduler counts, its bandwidth and its own devices."""
        needs = self.requests + self.bandwidth if self.bandwidth else self.requests
        if self.claims:
            needs += least_devices(tuple(each for each in self.claims if not each.shared_as))
        return needs

    @property
    def topology_keys(self) -> set[str]:
        """The keys of all its rules on other pods."""
        terms = self.affinity + self.anti_affinity
        return {each.topology_key for each in terms} | {each.topology_key for each in self.spreads}

    def tolerates(self, taint: Taint) -> bool:
        return any(toleration.tolerates(taint) for toleration in self.tolerations)


class Volume(Struct, frozen=True):
    """A pod's claim, resolved through its PersistentVolume or StorageClass."""

    claim: str  # namespace/name
    driver: str | None = None  # the CSI driver whose attach limit it counts against
    node_affinity: tuple[NodeTerm, ...] = ()  # any one must match; none: reachable everywhere
    bound: bool = True
    single_node: bool = True  # ReadWriteOnce
    single_pod: bool = False  # ReadWriteOncePod
    problem: str | None = None  # why the scheduler places no pod that uses it


class Owner(Struct, frozen=True, cache_hash=True):
    """The workload that replaces a pod when it goes: a Deployment, not its ReplicaSet."""

    kind: str
    namespace: str
    name: str
    selector: Selector | None = None  # of the direct controller, for the default spread scores

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.namespace}/{self.name}"


class Pod(Struct, frozen=True, gc=False, kw_only=True):
    """A pod that has not finished. Times are seconds since the epoch."""

    key: str  # namespace/name
    namespace: str
    spec: PodSpec
    labels: Labels = NO_LABELS
    owner: Owner | None = None
    volumes: tuple[Volume, ...] = ()
    node_name: str | None = None
    nominated_node: str | None = None
    uid: str = ""
    created: float | None = None
    started: float | None = None
    ready: bool = True
    terminating: bool = False
    protected_until: float | None = None  # karpenter.sh/do-not-disrupt; "true" is infinity
    protected_by: str = DO_NOT_DISRUPT  # the annotation that protects it, for messages
    disruption_cost: int = 0  # karpenter.sh/disruption-cost, else `deletion_cost`
    deletion_cost: int | None = None  # pod-deletion-cost, if the user has set it
    steering_cost: int = 0  # the one that joiner has set. It is void beside the user's
    moves: int = 0  # how often it, and the pods that it replaces, were evicted
    membership: Membership | None = None  # of a PodGroup
    claim_names: Labels = NO_LABELS  # by its claim source: the ResourceClaim made from a template
    devices: frozenset[DeviceId] | None = None  # allocated to its claims, if it is bound and known
    # What happens once it is evicted.
    irreplaceable: str | None = None  # why its owner would not bring it back on another node
    next_spec: PodSpec | None = None  # of the pod that its owner would make now, if that differs
    surges: bool = False  # its Deployment asks for the replacement to be Ready before it leaves
    detached_from: str | None = None  # for that, it has left the owner with this key

    @property
    def name(self) -> str:
        return self.key.partition("/")[2]

    @property
    def has_claims(self) -> bool:
        """Whether it, or the pod that would replace it, has DRA claims."""
        return bool(self.spec.claim_sources or (self.next_spec and self.next_spec.claim_sources))

    @property
    def is_daemon(self) -> bool:
        return self.owner is not None and self.owner.kind == "DaemonSet"

    @property
    def is_waiting_daemon(self) -> bool:
        """Whether it is a DaemonSet's pod that is not bound. Its node is its `nominated_node`."""
        return self.is_daemon and self.node_name is None and not self.terminating

    @property
    def is_in_replica_set(self) -> bool:
        """Whether its owner chooses which pod to delete when it scales in, by deletion cost."""
        kinds = ("Deployment", "Rollout", "ReplicaSet", "ReplicationController")
        return self.owner is not None and self.owner.kind in kinds

    @property
    def is_static(self) -> bool:
        return self.owner is not None and self.owner.kind == "Node"

    @property
    def is_overhead(self) -> bool:
        """Whether it comes and goes with its node: a DaemonSet's pod, or a static one."""
        return self.owner is not None and self.owner.kind in ("DaemonSet", "Node")

    @property
    def is_movable(self) -> bool:
        """Whether it needs a node of its own accord, and another if that one goes."""
        return not (self.terminating or self.is_overhead)


def effective_requests(
    containers: tuple[Container, ...],
    overhead: Resources = NO_RESOURCES,
    pod_requests: Mapping[str, int] = NO_RESOURCES,
) -> Resources:
    """What a pod takes of a node, its own slot in the pod count included.

    Mirrors `PodRequests` in k8s.io/component-helpers/resource: the larger of what runs to the end
    and of each init container beside the sidecars started before it.
    """
    running = peak = NO_RESOURCES
    for container in containers:
        if container.role is Role.INIT:
            peak = peak.at_least(running + container.requests)
        else:
            running += container.requests
    total = Resources({**running.at_least(peak), **pod_requests}) + overhead + {PODS: 1}
    return Resources({name: amount for name, amount in total.items() if amount})
