"""The pools to plan with when the input has none: those that EKS Auto Mode comes with."""

from collections.abc import Collection

from joiner.model.catalog import Catalog
from joiner.model.errors import Level, Notice
from joiner.model.labels import ARCH, CAPACITY_TYPE
from joiner.model.node_classes import NodeClassKind, NodeClassRef
from joiner.model.pools import NodePool
from joiner.model.requirements import Operator, Requirement
from joiner.model.taints import Effect, Taint

AUTO_MODE_CLASS = NodeClassRef("eks.amazonaws.com", NodeClassKind.AUTO_MODE.value, "default")
EC2_CLASS = NodeClassRef("karpenter.k8s.aws", NodeClassKind.EC2.value, "default")
EXOSCALE_CLASS = NodeClassRef("karpenter.exoscale.com", NodeClassKind.EXOSCALE.value, "default")
_CATEGORIES = ("c", "m", "r")
_HOUR_S = 3600.0


def class_for_built_in_pools(
    given: Collection[NodeClassRef], fallback: NodeClassRef
) -> NodeClassRef:
    """The input's node class, preferring one named "default", or else `fallback`."""
    return min(given, key=lambda each: (each.name != "default", each.name), default=fallback)


def built_in_pools(ref: NodeClassRef, catalog: Catalog, notices: list[Notice]) -> list[NodePool]:
    requirements = [Requirement(CAPACITY_TYPE, Operator.IN, ("on-demand",))]
    scope = "any type of the catalog"
    categories = {each.attributes.get("category") for each in catalog.types.values()}
    if ref.kind != NodeClassKind.EXOSCALE and categories.intersection(_CATEGORIES):
        scope = "c, m and r types from generation 5"
        requirements += [
            Requirement(f"{ref.group}/instance-category", Operator.IN, _CATEGORIES),
            Requirement(f"{ref.group}/instance-generation", Operator.GT, ("4",)),
        ]
    with_class = "" if ref == AUTO_MODE_CLASS else f", with {ref.kind} {ref.name}"
    pools = "EKS Auto Mode's built-in general-purpose and system pools"
    if ref.kind == NodeClassKind.EXOSCALE:
        pools = "a general-purpose and a system pool"
    message = f"the input has no NodePool, so {pools} are used ({scope}, on demand{with_class})."
    notices.append(Notice(Level.INFO, message))

    def pool(name: str, architectures: tuple[str, ...], *taints: Taint) -> NodePool:
        return NodePool(
            name=name,
            node_class=ref,
            requirements=(*requirements, Requirement(ARCH, Operator.IN, architectures)),
            taints=taints,
            consolidate_after_s=30.0,
            expire_after_s=336 * _HOUR_S,
            termination_grace_s=24 * _HOUR_S,
            built_in=True,
        )

    return [
        pool("general-purpose", ("amd64",)),
        pool("system", ("amd64", "arm64"), Taint("CriticalAddonsOnly", Effect.NO_SCHEDULE)),
    ]
