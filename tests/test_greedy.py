import numpy as np
import pytest

from qanalyze.greedy import Upgrade, best_upgrades


@pytest.mark.parametrize("seed", range(20))
def test_it_equals_a_search_of_every_upgrade_at_every_turn(seed):
    rng = np.random.default_rng(seed)
    noises, prices = -np.sort(-rng.random((6, 4))), np.sort(rng.random((6, 4)))

    def offers(levels, item):
        now = levels[item]
        gains, costs = noises[item, now] - noises[item], prices[item] - prices[item, now]
        return [Upgrade((item, level), gains[level], costs[level]) for level in range(now + 1, 4)]

    expected, levels, room = [], [0] * 6, 1.5
    while fitting := [u for item in range(6) for u in offers(levels, item) if u.price <= room]:
        best = max(fitting, key=lambda upgrade: upgrade.gain / upgrade.price)
        levels[best.choice[0]], room = best.choice[1], room - best.price
        expected.append(best.choice)
    found, levels = [], [0] * 6
    for upgrade in best_upgrades(range(6), lambda item: offers(levels, item), 1.5):
        levels[upgrade.choice[0]] = upgrade.choice[1]
        found.append(upgrade.choice)
    assert found == expected
