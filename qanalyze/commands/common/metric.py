"""The options of a search for a drop in a metric."""

from qanalyze.commands.options import MetricOptions
from qanalyze.errors import OptionError


def refuse_unused_metric(options: MetricOptions) -> None:
    """A search scores no metric without `--max-drop`."""
    if options["max_drop"] is None and options["metric"] is not None:
        raise OptionError("--metric is for --max-drop. Add that, or leave --metric out.")
