"""Merging running sums field by field, so that threads and shards can each keep their own."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self


class Mergeable:
    """Running sums, of which `merged` joins each attribute with that of other samples."""

    merge_rules: ClassVar[Mapping[str, Callable[[Any, Any], Any]]] = {}
    """The attributes that are joined in another way, such as by `max`."""

    def merge(self, other: Self) -> None:
        """Add the sums of other samples."""
        for name, value in vars(self).items():
            setattr(self, name, self.merge_rules.get(name, merged)(value, getattr(other, name)))


def merged(total: Any, part: Any) -> Any:
    """Numbers and arrays add up, and of two messages the first stays.

    Lists are merged item by item, and dicts key by key. Sums that one side lacks are dropped.
    """
    if isinstance(total, str | bool) or isinstance(part, str):
        return total or part
    if total is None or part is None:
        return None
    if isinstance(total, list):
        return [merged(*pair) for pair in zip(total, part, strict=True)]
    if isinstance(total, dict):
        return total | {
            key: merged(total[key], x) if key in total else x for key, x in part.items()
        }
    if hasattr(total, "merge"):
        total.merge(part)
        return total
    return total + part


def unchanged(total: Any, part: Any) -> Any:
    """The rule for an attribute that describes the sums, and is no sum itself."""
    return total
