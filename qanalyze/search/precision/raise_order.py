"""The order in which to raise nodes: most noise removed for the price first."""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from qanalyze.search.precision.levels import START, Level


@dataclass(frozen=True)
class LevelEstimate:
    """What a level is expected to leave of a node's noise, and its price over the start."""

    noise: float
    price: float


LevelEstimates = Mapping[str, Mapping[Level, LevelEstimate]]
"""For each node, or first of several that rise together, its levels. START is among them."""
State = Mapping[str, Level]
"""The nodes that are not at START."""


def noise_of(estimates: LevelEstimates, state: State) -> float:
    """The noise that is expected of a state."""
    return sum(by_level[state.get(name, START)].noise for name, by_level in estimates.items())


def price_of(estimates: LevelEstimates, state: State) -> float:
    """The price of a state."""
    return sum(estimates[name][level].price for name, level in state.items())


def raise_order(
    estimates: LevelEstimates, state: State, ceiling: float = math.inf
) -> Sequence[State]:
    """States that follow from `state`, each one raise dearer, for less than `ceiling`."""
    states: list[State] = []
    room = ceiling - price_of(estimates, state)
    waiting: list[tuple[float, str, Level]] = []

    def consider(name: str) -> None:
        now = estimates[name][state.get(name, START)]
        worth = {
            level: (now.noise - estimate.noise) / (estimate.price - now.price)
            for level, estimate in estimates[name].items()
            if estimate.noise < now.noise and 0 < estimate.price - now.price < room
        }
        if worth:
            best = max(worth, key=worth.__getitem__)
            heapq.heappush(waiting, (-worth[best], name, best))

    for name in estimates:
        consider(name)
    while waiting:
        _, name, level = heapq.heappop(waiting)
        step = estimates[name][level].price - estimates[name][state.get(name, START)].price
        if step < room:
            state, room = {**state, name: level}, room - step
            states.append(state)
        consider(name)
    return states


def steps_back(estimates: LevelEstimates, state: State) -> list[tuple[str, Level]]:
    """Every way to lower one node, the greatest saving first."""
    savings = {
        (name, lower): estimates[name][level].price - estimate.price
        for name, level in state.items()
        for lower, estimate in estimates[name].items()
    }
    return sorted((key for key in savings if savings[key] > 0), key=lambda key: -savings[key])
