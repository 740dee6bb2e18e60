"""Nodes, NodeClaims and CSINodes, each converted on its own."""

import math

from msgspec import Struct, field

from joiner.disruption.command import decode_command
from joiner.manifests import fields
from joiner.manifests.document import Document
from joiner.manifests.fields import (
    NO_QUANTITIES,
    Api,
    ApiTaint,
    Condition,
    Count,
    Metadata,
    Quantities,
    Time,
)
from joiner.manifests.fleet import pools, requirements
from joiner.manifests.fleet.measurement import MEASUREMENT, parse_measurement
from joiner.model import marks
from joiner.model.frozen import FrozenMap
from joiner.model.labels import HOSTNAME
from joiner.model.nodes import Node
from joiner.model.requirements import Requirement
from joiner.model.resources import Resources
from joiner.model.taints import CORDONED, Taint
from joiner.model.wording import epoch_s


class _NodeSpec(Api, frozen=True):
    taints: tuple[ApiTaint, ...] = ()
    unschedulable: bool = False
    provider_id: str = field(default="", name="providerID")


class _NodeInfo(Api, frozen=True):
    kubelet_version: str = ""


class _NodeStatus(Api, frozen=True):
    capacity: Quantities = NO_QUANTITIES
    allocatable: Quantities = NO_QUANTITIES
    conditions: tuple[Condition, ...] = ()
    node_info: _NodeInfo = _NodeInfo()


class _Node(Api, frozen=True):
    metadata: Metadata = Metadata()
    spec: _NodeSpec = _NodeSpec()
    status: _NodeStatus = _NodeStatus()


class _Requests(Api, frozen=True):
    requests: Quantities = NO_QUANTITIES


class _ClaimSpec(Api, frozen=True):
    requirements: tuple[fields.Expression, ...] = ()
    resources: _Requests = _Requests()
    taints: tuple[ApiTaint, ...] = ()
    startup_taints: tuple[ApiTaint, ...] = ()
    expire_after: str | None = None
    termination_grace_period: str | None = None


class _ClaimStatus(_NodeStatus, frozen=True):
    node_name: str = ""
    provider_id: str = field(default="", name="providerID")
    last_pod_event_time: Time | None = None


class _NodeClaim(Api, frozen=True):
    metadata: Metadata = Metadata()
    spec: _ClaimSpec = _ClaimSpec()
    status: _ClaimStatus = _ClaimStatus()


class _DriverLimit(Api, frozen=True):
    count: Count | None = None


class _Driver(Api, frozen=True):
    name: str
    allocatable: _DriverLimit = _DriverLimit()


class _Drivers(Api, frozen=True):
    drivers: tuple[_Driver, ...] = ()


class _CsiNode(Api, frozen=True):
    spec: _Drivers = _Drivers()


class NodeClaim(Struct, frozen=True):
    node: Node  # what the NodeClaim says of it; it has the Node's name once that is known
    startup_taints: tuple[Taint, ...]
    initialized: bool | None  # None: its status does not say
    requirements: tuple[Requirement, ...]
    requests: Resources


def parse_node(document: Document) -> Node:
    """A node that reports no condition at all, as in a manifest written by hand, is ready."""
    given = document.decode(_Node)
    capacity, allocatable = _size(given.status, document)
    taints = fields.taints(given.spec.taints, document.at("spec.taints"))
    is_held = marks.HELD in document.annotations  # the cordon is joiner's own, and will be lifted
    if is_held:
        taints = tuple(each for each in taints if each != CORDONED)
    elif given.spec.unschedulable and CORDONED not in taints:
        taints += (CORDONED,)
    protection = _protection(document)
    published = document.annotations.get(MEASUREMENT)
    return Node(
        name=document.name,
        labels=FrozenMap({HOSTNAME: document.name, **document.labels}),
        capacity=capacity,
        allocatable=allocatable,
        taints=taints,
        launching=is_held,
        ready=fields.condition(given.status.conditions, "Ready") is not False,
        deleting=given.metadata.deletion_timestamp is not None,
        waits_for_pods=given.metadata.deletion_timestamp is not None,
        protected=protection is not None,
        protected_by=protection or marks.DO_NOT_DISRUPT,
        provider_id=given.spec.provider_id or None,
        kubelet_version=given.status.node_info.kubelet_version or None,
        created=epoch_s(given.metadata.creation_timestamp),
        hashes=pools.hashes(document.annotations),
        measurement=parse_measurement(published) if published else None,
    )


def parse_node_claim(document: Document) -> NodeClaim:
    given, at = document.decode(_NodeClaim), document.at("spec")
    spec, status = given.spec, given.status
    name = status.node_name or document.name
    capacity, allocatable = _size(status, document)
    created = epoch_s(given.metadata.creation_timestamp)
    lifetime_s = pools.seconds_or_never(spec.expire_after or "Never", at / "expireAfter")
    expires = None  # a claim written by hand may leave this to its pool
    if spec.expire_after and created is not None:
        expires = math.inf if lifetime_s is None else created + lifetime_s
    grace = spec.termination_grace_period
    grace_s = pools.seconds_or_never(grace or "Never", at / "terminationGracePeriod")
    if grace_s is None and (grace or given.metadata.stored):
        grace_s = math.inf
    protection = _protection(document)
    drift = (c for c in status.conditions if c.type == "Drifted" and c.status == "True")
    command = decode_command(document.annotations.get(marks.MOVE, ""))
    node = Node(
        name=name,
        labels=FrozenMap({HOSTNAME: name, **document.labels}),
        capacity=capacity,
        allocatable=allocatable,
        taints=fields.taints(spec.taints, at / "taints"),
        deleting=bool(given.metadata.deletion_timestamp or (command and command.removes_node)),
        waits_for_pods=bool(given.metadata.deletion_timestamp)
        and not (command and command.forced)
        and marks.TERMINATION_TIME not in document.annotations,
        awaits=tuple(command.workloads) if command and not command.removes_node else (),
        protected=protection is not None,
        protected_by=protection or marks.DO_NOT_DISRUPT,
        claim=document.name,
        provider_id=status.provider_id or None,
        created=created,
        expires=expires,
        termination_grace_s=grace_s,
        last_pod_event=epoch_s(status.last_pod_event_time),
        drifted=next((each.reason or each.type for each in drift), None),
        hashes=pools.hashes(document.annotations),
    )
    return NodeClaim(
        node,
        fields.taints(spec.startup_taints, at / "startupTaints"),
        fields.condition(status.conditions, "Initialized"),
        tuple(
            requirements.lenient(each, at / "requirements" / index)
            for index, each in enumerate(spec.requirements)
        ),
        fields.resources(spec.resources.requests, at / "resources.requests"),
    )


def parse_volume_limits(document: Document) -> FrozenMap[str, int]:
    drivers = document.decode(_CsiNode).spec.drivers
    return FrozenMap({d.name: n for d in drivers if (n := d.allocatable.count) is not None})


def _protection(document: Document) -> str | None:
    """The annotation that protects a Node or NodeClaim from disruption."""
    keys = (marks.DO_NOT_DISRUPT, marks.SCALE_DOWN_DISABLED)
    return next((key for key in keys if document.annotations.get(key) == "true"), None)


def _size(status: _NodeStatus, document: Document) -> tuple[Resources, Resources]:
    """Capacity and allocatable. If one is missing, the other is used for both."""
    capacity = fields.resources(status.capacity, document.at("status.capacity"))
    allocatable = fields.resources(status.allocatable, document.at("status.allocatable"))
    return capacity or allocatable, allocatable or capacity
