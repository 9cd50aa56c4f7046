"""The grade from 64 samples without labels, beside the grade from all the data and the real loss.

`python -m benchmarks.grade mobilenet fastestdet` grades the pairs of those workloads alone.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np

import qanalyze
from benchmarks import measure, pairs, suite
from benchmarks.pairs import Pair
from benchmarks.replay import remembered_boxes, remembered_runs
from benchmarks.scores import FIGURES
from qanalyze.results.verdict import Verdict

DRAWS, DRAWN_SAMPLES, MUST_AGREE = 10, 64, 9
CLOSE = 1.5
"""A pair is close to a limit if its error is within this factor of the error at the limit."""


@lru_cache(maxsize=1)
def _unseen(name: str) -> list[suite.Arrays]:
    return suite.feeds(name, "unseen")


@lru_cache(maxsize=1)
def _decode(name: str) -> Callable | None:
    decode = suite.WORKLOADS[name].decode
    return decode and remembered_boxes(decode)


def grade_of(pair: Pair, sample_indices: Iterable[int]) -> Verdict:
    """What `validate` says of a pair on these unseen samples, without labels and without --task."""
    samples = [_unseen(pair.name)[at] for at in sample_indices]
    options = {"quick": True, "decode": _decode(pair.name)}
    return qanalyze.validate(suite.model(pair.name), pair.quantized(), samples, **options).verdict


def _error(name: str, headline: float) -> float:
    """A headline as a distance from the float model, which is 0 for the float model itself."""
    if name == "qsnr":
        return 10 ** (-headline / 10)
    return headline if name in ("kl", "cer") else 1 - headline


@dataclass(frozen=True)
class Graded:
    """A pair with its verdict from all the data, and the grade of each draw."""

    pair: Pair
    whole: Verdict
    draws: Counter[str]

    @property
    def agrees(self) -> bool:
        return self.draws[self.whole.grade] >= MUST_AGREE

    @property
    def close(self) -> bool:
        """Whether the headline from all the data lies close to one of its limits."""
        if (headline := self.whole.headline) is None:
            return False
        error, limits = (
            _error(headline.name, headline.value),
            (headline.good_from, headline.broken_beyond),
        )
        ratios = (error / _error(headline.name, limit) for limit in limits)
        return any(1 / CLOSE <= ratio <= CLOSE for ratio in ratios)

    @property
    def clearly_degraded(self) -> bool:
        """By the labels, or by an error on all the data that is well beyond the limit of `good`."""
        if self.pair.name in FIGURES:
            before, after = self.pair.figures()
            if (after - before) / FIGURES[self.pair.name].clear_loss >= 1:
                return True
        if (headline := self.whole.headline) is None:
            return self.whole.grade == "broken"
        return _error(headline.name, headline.value) > CLOSE * _error(
            headline.name, headline.good_from
        )

    @property
    def wrongly_good(self) -> bool:
        return self.clearly_degraded and "good" in (self.whole.grade, *self.draws)

    def row(self) -> list[object]:
        headline, figure = self.whole.headline, FIGURES.get(self.pair.name)
        labels = ""
        if figure:
            labels = "{} {} to {}".format(figure.name, *map(figure.text, self.pair.figures()))
        remarks = {
            "close to a limit": self.close,
            "clearly degraded": self.clearly_degraded,
            "**disagrees**": not self.agrees and not self.close,
            "**wrongly good**": self.wrongly_good,
        }
        return [
            f"{self.pair.name}, {self.pair.form}",
            self.whole.task,
            labels,
            f"{headline.name} {headline.value:.3f}" if headline else "",
            self.whole.grade,
            ", ".join(f"{count} {grade}" for grade, count in self.draws.most_common()),
            ", ".join(remark for remark, applies in remarks.items() if applies),
        ]


def graded(pair: Pair) -> Graded:
    """Every pair of a workload gets the same draws."""
    count = suite.WORKLOADS[pair.name].unseen
    randoms = map(np.random.default_rng, range(DRAWS))
    draws = (random.choice(count, DRAWN_SAMPLES, replace=False) for random in randoms)
    whole = grade_of(pair, range(count))
    return Graded(pair, whole, Counter(grade_of(pair, draw).grade for draw in draws))


def graded_pairs(name: str, *, rerun: bool) -> list[Graded]:
    """Those of one workload."""
    with nullcontext() if rerun else remembered_runs():
        return list(map(graded, pairs.pairs([name])))


def summary(results: list[Graded]) -> str:
    apart = [result for result in results if not result.close]
    degraded = [result for result in results if result.clearly_degraded]
    tasks = {result.whole.task for result in results}
    return (
        f"There are {len(results)} pairs over {len(tasks)} tasks. Of the {len(apart)} that are not "
        f"close to a limit, {sum(result.agrees for result in apart)} get the grade of all the data "
        f"in at least {MUST_AGREE} of {DRAWS} draws. Of the {len(degraded)} that are clearly "
        f"degraded, {sum(result.wrongly_good for result in degraded)} are ever called `good`."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(pairs.FORMS))
    parser.add_argument("--rerun", action="store_true", help="run the models again for each draw")
    arguments, results = parser.parse_args(), []

    def rows() -> Iterator[list[object]]:
        # Nothing here is timed, so two workloads may run side by side.
        with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
            grade = partial(graded_pairs, rerun=arguments.rerun)
            for found in pool.map(grade, arguments.names or pairs.FORMS):
                results.extend(found)
                yield from (result.row() for result in found)

    header = [
        "pair",
        "task found",
        "by the labels",
        "headline",
        "all the data",
        "draws of 64",
        "remarks",
    ]
    measure.print_table(header, rows())
    print(summary(results))


if __name__ == "__main__":
    main()
