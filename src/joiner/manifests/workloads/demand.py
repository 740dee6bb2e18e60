"""Collects the input's existing, missing and expected pods."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from operator import itemgetter

from msgspec import Struct
from msgspec.structs import replace

from joiner.manifests import fields
from joiner.manifests.document import DEFAULT_NAMESPACE, Document
from joiner.manifests.inventory import Inventory
from joiner.manifests.operators import creator
from joiner.manifests.pods import schema
from joiner.manifests.pods.admission import Admission
from joiner.manifests.pods.injection import Injection
from joiner.manifests.pods.reader import FINISHED, PodReader, Template
from joiner.manifests.storage import Storage
from joiner.manifests.workloads import controllers, expectations
from joiner.manifests.workloads.budgets import parse_budget
from joiner.manifests.workloads.controllers import Workload
from joiner.manifests.workloads.ownership import Owners, Ownership
from joiner.manifests.workloads.replacement import (
    History,
    Replacement,
    history,
    template_reader,
    without_impossible_surges,
)
from joiner.manifests.workloads.replicas import ExistingPods, Replicas
from joiner.manifests.workloads.rollouts import Applied
from joiner.model.errors import Level, Notice
from joiner.model.nodes import Node
from joiner.model.pods import Pod
from joiner.model.requirements import NodeTerm
from joiner.model.snapshot import Snapshot
from joiner.model.wording import counted, printable, some
from joiner.model.workloads import Omission
from joiner.scheduling.daemons import should_run

_RELEASE_EVERY = 4096  # pods


class PodStep(Struct, frozen=True, gc=False):
    """A pod's creation, or its deletion if the input repeats it with a deletionTimestamp."""

    pod: Pod
    deleted: bool = False


class _Entry(Struct, gc=False):
    pod: Pod | None  # None: it has finished
    owners: Owners
    past: History
    position: int
    succeeded: bool = False
    deleted_at: int | None = None


class _InputPods:
    """The input's Pod objects, deduplicated by name and matched to their workloads."""

    def __init__(self, reader: PodReader, ownership: Ownership, injection: Injection) -> None:
        self.files: set[str | None] = set()  # those that hold a pod from a cluster
        self._injection = injection
        self.changed: list[str] = []  # pods that were given twice, differently
        self._reader = reader
        self._ownership = ownership
        self._entries: dict[str, _Entry] = {}
        self._superseded: list[_Entry] = []  # deleted, and then given once more
        self._generated: Counter[str] = Counter()

    def add_all(self, documents: Iterable[tuple[int, Document]]) -> None:
        for count, (position, document) in enumerate(documents, 1):
            self._add(document, position)
            if count % _RELEASE_EVERY == 0:
                document.release_file()

    def _add(self, document: Document, position: int) -> None:
        given = document.decode(schema.Pod)
        metadata = given.metadata
        namespace = metadata.namespace or DEFAULT_NAMESPACE
        name = metadata.name or self._generated_name(metadata.generate_name)
        key = f"{namespace}/{fields.check_name(name, document, 'metadata.name')}"
        before = self._entries.get(key)
        if before and before.pod and metadata.deletion_timestamp:
            before.deleted_at = before.deleted_at or position
            return
        if metadata.stored:
            self.files.add(document.file)
        elif not given.spec.node_name:
            template = self._injection.applied(Template(given, namespace, document.at("")))
            given = replace(given, spec=template.given.spec)
        owners = self._ownership.of_pod(namespace, metadata, given.spec.node_name)
        phase = given.status.phase
        pod = None if phase in FINISHED else self._reader.pod(document, given, name, owners.owner)
        if before and before.deleted_at:
            self._superseded.append(before)
        elif before:
            position = before.position
            if before.pod != pod:
                self.changed.append(f"Pod {key}")
        entry = _Entry(pod, owners, history(metadata), position, phase == "Succeeded")
        self._entries[pod.key if pod else key] = entry

    def apply_replacements(self, reader: PodReader, named_kinds: Collection[str]) -> None:
        """Says of each pod what its owner does after an eviction."""
        by_controller: dict[Owners, list[_Entry]] = defaultdict(list)
        for entry in self._entries.values():
            by_controller[entry.owners].append(entry)
        for owners, entries in by_controller.items():
            if not owners.has_movable_pods:
                continue
            replacement = Replacement(owners, reader, named_kinds)
            without_retry = replacement.without_retry(filter(None, map(_present, entries)))
            for entry in entries:
                if entry.pod:
                    entry.pod = replacement.applied(entry.pod, entry.past, without_retry)

    def drop(self, pods: Iterable[Pod]) -> None:
        for pod in pods:
            del self._entries[pod.key]

    def _generated_name(self, prefix: str) -> str:
        self._generated[prefix] += 1
        return prefix and f"{prefix}{self._generated[prefix] - 1}"

    def keys(self) -> set[str]:
        """The keys of all pods, including finished ones."""
        return set(self._entries)

    def pods(self) -> list[Pod]:
        return [pod for entry in self._entries.values() if (pod := _present(entry))]

    def members(self) -> dict[Workload, list[Pod]]:
        found = defaultdict(list)
        for entry in self._entries.values():
            if entry.owners.workload and (pod := _present(entry)):
                found[entry.owners.workload].append(pod)
        return dict(found)

    def finished(self) -> Iterator[tuple[Workload, bool]]:
        """The workload of each finished pod, and whether the pod succeeded."""
        for entry in self._entries.values():
            if entry.pod is None and entry.owners.workload:
                yield entry.owners.workload, entry.succeeded

    def steps(self) -> Iterator[tuple[int, PodStep]]:
        for entry in (*self._superseded, *self._entries.values()):
            if entry.pod:
                yield entry.position, PodStep(entry.pod)
                if entry.deleted_at:
                    yield entry.deleted_at, PodStep(entry.pod, deleted=True)


def _present(entry: _Entry) -> Pod | None:
    return replace(entry.pod, terminating=True) if entry.pod and entry.deleted_at else entry.pod


class PodDemand:
    def __init__(
        self,
        inventory: Inventory,
        admission: Admission,
        notices: list[Notice],
        replaces_pods: Collection[str],
        *,
        at_peak: bool = False,
    ) -> None:
        self._storage = _read_storage(inventory)
        reader = PodReader(admission, self._storage, notices)
        positions = {each: at for at, each in inventory.with_positions(*controllers.KINDS)}
        parsed = controllers.parse_workloads(list(positions), notices)
        self._positions = {workload: positions[each] for each, workload in parsed.items()}
        workloads = list(self._positions)
        ownership = Ownership(workloads)
        injection = Injection(inventory["Namespace"], notices)
        self._input_pods = _InputPods(reader, ownership, injection)
        self._input_pods.add_all(inventory.take_pods())
        self._input_pods.apply_replacements(template_reader(admission), replaces_pods)
        inventory.changed += self._input_pods.changed
        existing = ExistingPods(
            self._input_pods.members(), self._input_pods.keys(), list(self._input_pods.finished())
        )
        applied = Applied(inventory, parsed, existing.members, self._input_pods.files, injection)
        scaling = [*inventory["HorizontalPodAutoscaler"], *inventory["ScaledObject"]]
        scalers = expectations.autoscalers(scaling, ownership)
        if at_peak and not scaling:
            message = "the input has no HPA and no ScaledObject, so --at-peak adds no pod."
            notices.append(Notice(Level.WARNING, message, fix="add yours with -f."))
        counts = applied.counts(scalers, at_peak=at_peak)
        replicas = Replicas(
            workloads, ownership, existing, reader, self._storage, counts, applied.template
        )
        buffers = expectations.Buffers(
            inventory["PodTemplate"], ownership, replicas, reader, notices
        )
        self._input_pods.drop(applied.roll_out(replicas, template_reader(admission), notices))
        self._missing = replicas.missing(scalers if at_peak else ())
        unplanned = [
            *(each for each in positions if each not in parsed),
            *inventory.pod_creators,
        ]
        self.omissions = _omissions(
            self._without_pods(unplanned, workloads),
            inventory.kustomizations,
            list(expectations.without_target(scaling, ownership)) if at_peak else [],
        )
        self._daemons = replicas.daemons()
        self._known_daemons = {w.owner.key for w in workloads if w.owner.kind == "DaemonSet"}
        self._existing = self._input_pods.pods()
        self.buffers = tuple(buffers.expectations(inventory["CapacityBuffer"]))
        self.scaling = tuple(expectations.scaling(scalers, replicas))
        self.surges = tuple(replicas.surges())
        self.desired_replicas = ownership.desired_replicas(replicas.desired)
        self.templates = tuple(map(replicas.prototype, workloads))
        self.budget_rules = tuple(map(parse_budget, inventory["PodDisruptionBudget"]))

    def _without_pods(self, creators: list[Document], workloads: list[Workload]) -> list[str]:
        """The creators whose pods the input lacks. A dump has the pods of all that is in it."""
        if not creators:
            return []
        owners = (pod.owner for pod in self._input_pods.pods() if pod.owner)
        known = {(each.namespace, each.kind, each.name) for each in owners}
        known |= {(w.owner.namespace, w.parent.kind, w.parent.name) for w in workloads if w.parent}
        return [
            printable(f"{each.kind} {each.namespace}/{each.name}")
            for each in map(creator, creators)
            if (each.namespace, each.kind, each.name) not in known
            and not (self._input_pods.files and each.stored)
        ]

    def steps(self) -> list[PodStep]:
        """Pods in input order. Generated replicas take their workload's position, and so does one
        pod for each DaemonSet that has none in the input."""
        steps = list(self._input_pods.steps())
        for workload, pods in self._missing.items():
            steps += ((self._positions[workload], PodStep(pod)) for pod in pods)
        shown = {pod.owner.key for pod in self._existing if pod.owner and pod.is_daemon}
        for workload, pod in self._daemons.items():
            if workload.owner.key not in shown:
                steps.append((self._positions[workload], PodStep(replace(pod, key=f"{pod.key}-0"))))
        return [step for _, step in sorted(steps, key=itemgetter(0))]

    def daemons(self) -> tuple[Pod, ...]:
        """A template pod for each DaemonSet. If the input has only its pods, the newest is used."""
        newest: dict[str, Pod] = {}
        for pod in self._existing:
            if pod.owner and pod.is_daemon and pod.owner.key not in self._known_daemons:
                other = newest.setdefault(pod.owner.key, pod)
                if (pod.created or 0.0) > (other.created or 0.0):
                    newest[pod.owner.key] = pod
        inferred = (
            Pod(
                key=key.partition("/")[2],
                namespace=pod.namespace,
                spec=pod.spec,
                labels=pod.labels,
                owner=pod.owner,
            )
            for key, pod in newest.items()
        )
        return (*self._daemons.values(), *inferred)

    def waiting_daemons(self, snapshot: Snapshot) -> dict[str, Pod]:
        """The DaemonSets' pending pods, and those that their controllers have yet to create."""
        nodes = snapshot.nodes
        waiting = [p for p in self._existing if p.nominated_node in nodes and p.is_waiting_daemon]
        made = {(pod.owner.key, pod.nominated_node) for pod in waiting if pod.owner}
        for workload, template in self._daemons.items():
            if workload.at.document.live:
                continue
            key = workload.owner.key
            served = {pod.node_name for pod in snapshot.replicas_of(key).values()}
            waiting += (
                replace(template, key=f"{template.key}-{name}", nominated_node=name)
                for name, node in nodes.items()
                if name not in served and (key, name) not in made and should_run(template, node)
            )
        return {pod.key: pod for pod in waiting}

    def volume_terms(self) -> list[NodeTerm]:
        """Where the input's PersistentVolumes are."""
        return [term for each in self._storage.volumes.values() for term in each.node_affinity]

    def pods(self, nodes: Mapping[str, Node], notices: list[Notice]) -> list[Pod]:
        """The pods bound to these nodes and the pending ones, with their volumes resolved."""
        pods, absent_nodes = [], []
        for pod in self._existing:
            if pod.node_name in nodes:
                pods.append(pod)
            elif not pod.is_movable:
                continue
            elif pod.node_name:
                absent_nodes.append(pod.node_name)
                pods.append(replace(pod, node_name=None, started=None, ready=False))
            elif pod.nominated_node and pod.nominated_node not in nodes:
                pods.append(replace(pod, nominated_node=None))
            else:
                pods.append(pod)
        if absent_nodes:
            notices.append(_missing_nodes_notice(absent_nodes))
        pods += (pod for missing in self._missing.values() for pod in missing)
        return without_impossible_surges(self._storage.attach(pods, nodes, notices), notices)


def _omissions(
    creators: list[str], kustomizations: list[str], scalers: list[Document]
) -> list[Omission]:
    found = (
        Omission(
            "objects that make pods, which are not planned",
            tuple(dict.fromkeys(creators)),
            "add the workloads or pods that they make, for example with `helm template`.",
        ),
        Omission(
            "the patches, charts and remote resources of kustomizations",
            tuple(kustomizations),
            "pipe `kubectl kustomize FOLDER` into -f -.",
        ),
        Omission(
            "the peak of autoscalers whose workload is not in the input",
            tuple(each.title for each in scalers),
            "add the workloads with -f.",
        ),
    )
    return [each for each in found if each.names]


def _read_storage(inventory: Inventory) -> Storage:
    storage = Storage()
    for kind, add in (
        ("StorageClass", storage.add_class),
        ("PersistentVolume", storage.add_volume),
        ("PersistentVolumeClaim", storage.add_claim),
    ):
        for document in inventory[kind]:
            add(document)
    return storage


def _missing_nodes_notice(node_names: Sequence[str]) -> Notice:
    return Notice(
        Level.WARNING,
        f"planning {counted(len(node_names), 'bound pod')} as pending, "
        f"because the input lacks these nodes: {some(node_names)}.",
        fix="add `kubectl get nodes -o json` to plan from the fleet as it is.",
    )
