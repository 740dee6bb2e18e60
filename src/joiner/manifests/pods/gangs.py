"""PodGroups, and the annotations and labels by which a pod joins one."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Annotated, TypeAlias

from msgspec import Meta, field

from joiner.manifests import fields
from joiner.manifests.document import Document
from joiner.manifests.pods import schema
from joiner.model.errors import Level, Notice
from joiner.model.frozen import FrozenMap
from joiner.model.gangs import Membership, PodGroup
from joiner.model.snapshot import Snapshot
from joiner.model.wording import epoch_s, some

_Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**31 - 1)]
_COSCHEDULING_LABEL = "scheduling.x-k8s.io/pod-group"
_shared_membership = lru_cache(1024)(Membership)


class _Spec(fields.Api, frozen=True):
    min_member: _Count = 0
    min_task_member: dict[str, _Count] = field(default_factory=dict)


class _Status(fields.Api, frozen=True):
    succeeded: _Count = 0


class _PodGroup(fields.Api, frozen=True):
    metadata: fields.Metadata = fields.Metadata()
    spec: _Spec = _Spec()
    status: _Status = _Status()


def parse_pod_group(document: Document) -> PodGroup:
    given = document.decode(_PodGroup)
    spec, succeeded = given.spec, given.status.succeeded
    # Volcano ignores the tasks' minimums if their sum is above the group's (`CheckTaskValid`). Nor
    # can they be checked once members have finished, since the status doesn't give their tasks.
    by_task = not succeeded and sum(spec.min_task_member.values()) <= spec.min_member
    return PodGroup(
        key=f"{document.namespace}/{document.name}",
        min_member=spec.min_member,
        min_task_member=FrozenMap(spec.min_task_member if by_task else {}),
        succeeded=succeeded,
        created=epoch_s(given.metadata.creation_timestamp),
    )


def membership(
    namespace: str, annotations: schema.Annotations, labels: Mapping[str, str]
) -> Membership | None:
    name = annotations.group_name or annotations.volcano_group or labels.get(_COSCHEDULING_LABEL)
    if not name:
        return None
    task = annotations.task or labels.get(schema.TASK, "")
    return _shared_membership(f"{namespace}/{name}", task)


def pod_group_notices(snapshot: Snapshot) -> Iterator[Notice]:
    named = {pod.membership.group for pod in snapshot.pods.values() if pod.membership}
    groups = snapshot.pod_groups
    if unknown := sorted(named - groups.keys()):
        yield Notice(
            Level.WARNING,
            f"pods name PodGroups that are not in the input: {some(unknown)}. Their minimums are "
            "unknown, so nodes may be bought for part of a gang, and none of these pods is evicted "
            "for a saving.",
            fix="add the PodGroups to the input.",
        )
    empty = (each for key, each in groups.items() if key not in named)
    if waiting := sorted(each.key for each in empty if each.is_gang and not each.succeeded):
        message = f"nothing is bought for PodGroups that have no pods: {some(waiting)}."
        yield Notice(Level.INFO, message)
