"""`split`: where to cut a model between a device and a server?"""

from qanalyze.commands.options import SplitOptions
from qanalyze.context.model import ModelContext
from qanalyze.data.labels import read_classes, read_labels
from qanalyze.errors import OptionError
from qanalyze.graph.names import as_list
from qanalyze.results.split import SplitResult
from qanalyze.search.codecs.choice import read_specs
from qanalyze.search.cuts.answers import accuracy_of
from qanalyze.search.cuts.halves import make_halves
from qanalyze.search.cuts.latency import Link, quickest
from qanalyze.search.cuts.search import CutSearch

CODECS = ("none", "uniform:bits=12", "uniform:bits=8", "png", "codebook:bits=4", "jpeg:quality=90")


def run(context: ModelContext, options: SplitOptions) -> SplitResult:
    """Measure each cut with each codec."""
    at, max_cuts, output = options["at"], options["max_cuts"], options["output"]
    specs, floor = read_specs(options["codec"] or CODECS), options["min_qsnr"]
    link = Link.of(options["bandwidth"], options["device_slowdown"])
    if not isinstance(max_cuts, int) or max_cuts < 1:
        raise OptionError(f"--max-cuts is {max_cuts!r}. Give a whole number, 1 or more.")
    search = CutSearch(context, context.outputs(output), specs, at, max_cuts)
    # The labels beside a file's texts may be for another task, so they must be asked for.
    is_unasked = options["labels"] is None and context.data.source.own_labels is not None
    labels = None if is_unasked else read_labels(options["labels"], context.data)
    search.measure(labels, read_classes(options["classes"]))
    rows = search.rows(floor)
    rows = [link.timed(row) for row in rows] if link else rows
    models = halves = None
    notes: list[str] = []
    if at and len(rows) == 1:
        models, halves, notes = make_halves(context, search.by_cut[0].cut, search.first)
    common = context.result_fields(
        [*search.notes(), *notes],
        search.labels.files if search.labels else (),
        codec=[spec.text for spec in specs],
        at=as_list(at),
        max_cuts=max_cuts,
        output=as_list(output),
        labels=search.labels and search.labels.origin,
        min_qsnr=floor,
        bandwidth=link and link.megabits,
        device_slowdown=link and link.slowdown,
    )
    return SplitResult(
        **common,
        samples=context.data.samples,
        outputs=search.outputs,
        macs=search.macs.total() / context.data.samples,
        model_ms=search.model_ms,
        accuracy=accuracy_of(search.answers),
        cuts=rows,
        recommended=quickest(rows),
        device_only_ms=link.slowdown * search.model_ms if link else None,
        halves=halves,
        skipped=search.skipped + context.unreached(),
        _halves=models,
    )
