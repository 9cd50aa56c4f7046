"""Greedy allocation: spending a budget on the upgrades that gain most for their price."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")
Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Upgrade(Generic[Choice]):
    """One way to improve an item, such as more bits for a weight."""

    choice: Choice
    gain: float
    price: float

    @property
    def worth(self) -> float:
        """The gain for each unit of the price."""
        return self.gain / self.price if self.price > 0 else math.inf


def best_upgrades(
    items: Iterable[Item],
    offers: Callable[[Item], Iterable[Upgrade[Choice]]],
    budget: float = math.inf,
) -> Iterator[Upgrade[Choice]]:
    """Yield the upgrades that gain something and fit the budget, with the best `worth` first.

    `offers` gives the upgrades that an item can have now. The caller applies each upgrade before it
    asks for the next, and `offers` must then leave that one out. A tie goes to the earlier item.
    """
    listed = list(items)
    waiting: list[tuple[float, int]] = []

    def best_of(index: int) -> Upgrade[Choice] | None:
        fitting = (u for u in offers(listed[index]) if u.gain > 0 and u.price <= budget)
        return max(fitting, key=lambda upgrade: upgrade.worth, default=None)

    def queue(index: int) -> None:
        if (upgrade := best_of(index)) is not None:
            heapq.heappush(waiting, (-upgrade.worth, index))

    for index in range(len(listed)):
        queue(index)
    while waiting:
        promised, index = heapq.heappop(waiting)
        # The upgrades that were made while an item waited may have lowered its worth.
        if (upgrade := best_of(index)) is not None and upgrade.worth >= -promised:
            budget -= upgrade.price
            yield upgrade
        queue(index)
