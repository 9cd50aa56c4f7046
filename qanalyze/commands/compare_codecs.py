"""`codecs`: which codec suits these tensors?"""

from dataclasses import replace

from qanalyze.commands.options import CodecsOptions
from qanalyze.errors import OptionError
from qanalyze.graph.names import as_list
from qanalyze.results.codecs import CodecsResult
from qanalyze.search.codecs import choice
from qanalyze.search.codecs.tensors import TensorSource, open_tensors
from qanalyze.search.codecs.trials import require_tensors, try_codecs
from qanalyze.units import parse_size


def run(source: TensorSource, options: CodecsOptions) -> CodecsResult:
    """Try each codec on each tensor."""
    codec, tensor, error_feedback = options["codec"], options["tensor"], options["error_feedback"]
    min_qsnr, max_size = options["min_qsnr"], options["max_size"]
    specs = choice.read_specs(codec) if codec else []
    found = open_tensors(source, tensor)
    if error_feedback and found.steps is None:
        raise OptionError(
            f"--error-feedback carries error from step to step, but {found.label} is not a "
            "sequence. Pass a folder with one .npz file for each step."
        )
    require_tensors(found)
    steps = len(found.steps or [found.label])

    def limit(raw: int) -> int | None:
        return None if max_size is None else parse_size(max_size, raw // steps) * steps

    if not specs:
        room = limit(sum(layer.nbytes for layer in found.layers))
        elements = sum(layer.size for layer in found.layers)
        specs = choice.read_specs(choice.sweep(min_qsnr, room and 8 * room / elements))
    limit(100 * steps)  # a bad size is refused before the work
    rows, by_codec = try_codecs(found, specs, bool(error_feedback))
    rows = [replace(row, recommended=choice.recommend(row.codecs, min_qsnr, None)) for row in rows]
    totals = choice.mark_best([sums.trial(None) for sums in by_codec])
    raw = sum(row.bytes for row in rows)
    max_bytes = limit(raw)
    recommended = choice.recommend(totals, min_qsnr, max_bytes)
    return CodecsResult(
        settings={
            "source": found.label,
            "codec": [spec.text for spec in specs],
            "tensor": as_list(tensor),
            "min_qsnr": min_qsnr,
            "max_size": None if max_bytes is None else max_bytes // steps,
            "error_feedback": bool(error_feedback),
        },
        notes=list(found.notes),
        bytes=raw,
        steps=found.steps,
        tensors=rows,
        totals=totals,
        recommended=recommended,
        target_met=None if min_qsnr is None and max_size is None else recommended is not None,
        skipped=found.skipped,
        _inputs=found.files,
    )
