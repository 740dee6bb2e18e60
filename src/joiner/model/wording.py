"""Phrases and figures for people, which every layer's messages share."""

import re
from collections.abc import Iterable
from datetime import UTC, datetime

from joiner.model.quantity import MIB, format_amount, is_bytes

_SHOWN = 3


def printable(text: str) -> str:
    """Text that cannot steer a terminal."""
    return text if text.isprintable() else repr(text)[1:-1]


def some(names: Iterable[str]) -> str:
    """Such as "a, b, c and 12 more", so that one notice can stand for thousands of objects."""
    distinct = list(dict.fromkeys(names))
    rest = f" and {len(distinct) - _SHOWN:,} more" if len(distinct) > _SHOWN else ""
    return printable(", ".join(distinct[:_SHOWN])) + rest


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def with_article(instance_type: str) -> str:
    """Such as "a c6a.large" and "an m6a.large": a family's first letters are spoken one by one."""
    starts_with_vowel = re.match(r"[aeio]|[fhlmnrsx][^aeiou]{0,2}\d", instance_type.lower())
    return f"{'an' if starts_with_vowel else 'a'} {instance_type}"


def readable(resource: str, amount: int, *, round_up: bool = False) -> str:
    """A quantity, in whole MiB where it is large. Round a need up, and what there is down."""
    if is_bytes(resource) and amount > MIB:
        amount = amount + -amount % MIB if round_up else amount - amount % MIB
    return format_amount(resource, amount)


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def epoch_s(time: datetime | None) -> float | None:
    return time.timestamp() if time else None
