"""The field types that many kinds share, and their conversion with the API server's checks."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from joiner.manifests.decoding import shown
from joiner.manifests.document import Document, Field
from joiner.model.errors import InputError
from joiner.model.frozen import FrozenMap
from joiner.model.labels import NO_LABELS
from joiner.model.quantity import parse_amount, parse_quantity
from joiner.model.requirements import (
    COMPARISONS,
    INTEGER,
    NodeTerm,
    Operator,
    Requirement,
    Selector,
)
from joiner.model.resources import NO_RESOURCES, Resources
from joiner.model.taints import Effect, Taint
from joiner.node.settings.values import parse_seconds

Quantities: TypeAlias = dict[str, str | int | float]
Time: TypeAlias = Annotated[datetime, Meta(tz=True)]
Int32: TypeAlias = Annotated[int, Meta(ge=-(2**31), le=2**31 - 1)]
Count: TypeAlias = Annotated[int, Meta(ge=0, le=2**31 - 1)]

NO_QUANTITIES: Quantities = FrozenMap()
NO_FIELDS: dict[str, object] = FrozenMap()

SET_OPERATORS = (Operator.IN, Operator.NOT_IN, Operator.EXISTS, Operator.DOES_NOT_EXIST)
_NODE_OPERATORS = (*SET_OPERATORS, Operator.GT, Operator.LT)


class Api(Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    """The part of an API type that joiner reads."""


class OwnerReference(Api, frozen=True):
    kind: str
    name: str
    controller: bool | None = None
    api_version: str = ""

    @property
    def qualified_kind(self) -> str:
        """KIND.GROUP for a custom resource, whose group always has a dot, and otherwise KIND."""
        group = self.api_version.rpartition("/")[0]
        return f"{self.kind}.{group}" if "." in group else self.kind


class Metadata(Api, frozen=True):
    name: str = ""
    generate_name: str = ""
    namespace: str = ""
    labels: dict[str, str] = NO_LABELS
    uid: str = ""
    resource_version: str = ""
    generation: int = 0
    creation_timestamp: Time | None = None
    deletion_timestamp: Time | None = None
    owner_references: tuple[OwnerReference, ...] = ()

    @property
    def stored(self) -> bool:
        """Whether it comes from a cluster, so that admission has already seen it."""
        return bool(self.uid or self.resource_version or self.creation_timestamp)

    @property
    def controller(self) -> OwnerReference | None:
        for owner in self.owner_references:
            if owner.controller:
                return owner
        # Manifests written by hand seldom say which owner is the controller.
        return next((each for each in self.owner_references if each.controller is None), None)


class Condition(Api, frozen=True):
    type: str = ""
    status: str = ""
    reason: str = ""


class Expression(Api, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()


class LabelSelector(Api, frozen=True):
    match_labels: dict[str, str] = NO_LABELS
    match_expressions: tuple[Expression, ...] = ()


class NodeSelectorTerm(Api, frozen=True):
    match_expressions: tuple[Expression, ...] = ()
    match_fields: tuple[Expression, ...] = ()


class NodeSelector(Api, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()


class ApiTaint(Api, frozen=True):
    key: str
    effect: str
    value: str = ""


class UnknownValueError(InputError):
    """A value that Kubernetes 1.34 lacks. In an object from a cluster, a later version added it."""


def one_of(value: str, known: Collection[str], at: Field) -> str:
    if value not in known:
        error = at.error(f"{shown(value)} is not one of {', '.join(known)}")
        raise UnknownValueError(error.problem, error.origin)
    return value


def check_name(name: str, document: Document, field: str) -> str:
    if not name:
        raise document.error(field, "is required")
    if "/" in name or len(name) > 253 or not name.isprintable():
        raise document.error(field, f"{shown(name)} is not a valid name")
    return name


def resources(quantities: Mapping[str, str | int | float], at: Field) -> Resources:
    amounts = {}
    for name, value in quantities.items():
        try:
            amounts[name] = parse_amount(name, value)
        except ValueError as error:
            problem = str(error).replace(repr(value), shown(value))
            raise (at / name).error(problem + _unit_hint(value)) from error
        if amounts[name] <= 0 and parse_quantity(value) < 0:
            raise (at / name).error(f"{shown(value)} must not be negative")
    return Resources(amounts) if amounts else NO_RESOURCES


def _unit_hint(value: str | int | float) -> str:
    if "${" in str(value):
        return "; substitute its variables first, for example with `flux envsubst`"
    found = re.fullmatch(r"([\d.]{1,20}) *([kmgt])i?b?", str(value), re.IGNORECASE)
    if not found or str(value).endswith("m"):
        return ""
    return f"; did you mean {found[1]}{found[2].upper()}i?"


def requirement(expression: Expression, operators: Sequence[Operator], at: Field) -> Requirement:
    operator = Operator(one_of(expression.operator, operators, at / "operator"))
    values = expression.values
    if not expression.key:
        raise (at / "key").error("is required")
    if operator in COMPARISONS:
        if len(values) != 1 or not INTEGER.fullmatch(values[0]):
            raise (at / "values").error(f"{operator} takes one integer, got {shown(values)}")
    elif operator in (Operator.IN, Operator.NOT_IN):
        if not values:
            raise (at / "values").error(f"{operator} needs at least one value")
    elif values:
        raise (at / "values").error(f"{operator} takes no values, got {shown(values)}")
    return Requirement(expression.key, operator, tuple(dict.fromkeys(values)))


def _requirements(
    expressions: Iterable[Expression], operators: Sequence[Operator], at: Field
) -> tuple[Requirement, ...]:
    return tuple(requirement(each, operators, at / i) for i, each in enumerate(expressions))


def selector(given: LabelSelector | None, at: Field) -> Selector | None:
    if given is None:
        return None
    expressions = _requirements(given.match_expressions, SET_OPERATORS, at / "matchExpressions")
    return Selector(Selector.of(given.match_labels).requirements + expressions)


def node_term(term: NodeSelectorTerm, at: Field) -> NodeTerm:
    for index, expression in enumerate(term.match_fields):
        one_of(expression.key, ["metadata.name"], at / "matchFields" / index / "key")
    return NodeTerm(
        _requirements(term.match_expressions, _NODE_OPERATORS, at / "matchExpressions"),
        _requirements(term.match_fields, (Operator.IN, Operator.NOT_IN), at / "matchFields"),
    )


def node_terms(given: NodeSelector | None, at: Field) -> tuple[NodeTerm, ...]:
    if given is None:
        return ()
    at /= "nodeSelectorTerms"
    if not given.node_selector_terms:
        raise at.error("needs at least one term")
    return tuple(node_term(term, at / i) for i, term in enumerate(given.node_selector_terms))


def only_node(name: str) -> NodeTerm:
    return NodeTerm(names=(Requirement("metadata.name", Operator.IN, (name,)),))


def both(terms: tuple[NodeTerm, ...], extra: NodeTerm) -> tuple[NodeTerm, ...]:
    """The node affinity that asks for one of `terms`, if there are any, and for `extra`."""
    narrowed = (
        NodeTerm(term.labels + extra.labels, term.names + extra.names)
        if term.labels or term.names
        else term
        for term in terms
    )
    return tuple(narrowed) or (extra,)


def taints(given: Iterable[ApiTaint], at: Field) -> tuple[Taint, ...]:
    return tuple(
        Taint(each.key, Effect(one_of(each.effect, list(Effect), at / i / "effect")), each.value)
        for i, each in enumerate(given)
    )


def duration_s(text: str) -> float | None:
    """A Go duration such as 1h30m, or None if it is not one."""
    try:
        return float(parse_seconds(text))
    except ValueError:
        return None


def condition(conditions: Iterable[Condition], kind: str) -> bool | None:
    """Whether a condition is True. None: it is not reported."""
    for each in conditions:
        if each.type == kind:
            return each.status == "True"
    return None
