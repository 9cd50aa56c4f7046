"""The order in which to raise nodes: most noise removed for the price first."""

from __future__ import annotations

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qanalyze.analysis.tune.levels import START, Level


@dataclass(frozen=True)
class Offer:
    """What a level is expected to leave of a node's noise, and its price over the start."""

    noise: float
    price: float


Menu = Mapping[str, Mapping[Level, Offer]]
"""For each node, or first of several that rise together, its levels. START is among them."""
State = Mapping[str, Level]
"""The nodes that are not at START."""


def noise_of(menu: Menu, state: State) -> float:
    """The noise that is expected of a state."""
    return sum(offers[state.get(name, START)].noise for name, offers in menu.items())


def price_of(menu: Menu, state: State) -> float:
    """The price of a state."""
    return sum(menu[name][level].price for name, level in state.items())


def ladder(menu: Menu, state: State, ceiling: float = math.inf) -> Sequence[State]:
    """States that follow from `state`, each one raise dearer, for less than `ceiling`."""
    rungs: list[State] = []
    room = ceiling - price_of(menu, state)
    waiting: list[tuple[float, str, Level]] = []

    def consider(name: str) -> None:
        now = menu[name][state.get(name, START)]
        worth = {
            level: (now.noise - offer.noise) / (offer.price - now.price)
            for level, offer in menu[name].items()
            if offer.noise < now.noise and 0 < offer.price - now.price < room
        }
        if worth:
            best = max(worth, key=worth.__getitem__)
            heapq.heappush(waiting, (-worth[best], name, best))

    for name in menu:
        consider(name)
    while waiting:
        _, name, level = heapq.heappop(waiting)
        step = menu[name][level].price - menu[name][state.get(name, START)].price
        if step < room:
            state, room = {**state, name: level}, room - step
            rungs.append(state)
        consider(name)
    return rungs


def steps_back(menu: Menu, state: State) -> list[tuple[str, Level]]:
    """Every way to lower one node, the greatest saving first."""
    savings = {
        (name, lower): menu[name][level].price - offer.price
        for name, level in state.items()
        for lower, offer in menu[name].items()
    }
    return sorted((key for key in savings if savings[key] > 0), key=lambda key: -savings[key])
