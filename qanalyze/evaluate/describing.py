"""Describing a model's inputs and outputs, from its graph and a survey, for the tasks to read."""

from dataclasses import replace
from functools import partial

import numpy as np

from qanalyze.context.model import ModelContext
from qanalyze.data.decoder import role_of, token_input
from qanalyze.data.image_labels import image_size
from qanalyze.data.inputs import resolve_inputs
from qanalyze.evaluate.evaluator import is_float_output
from qanalyze.evaluate.survey import Survey
from qanalyze.evaluate.tasks.classification import SCORE_NAMES
from qanalyze.evaluate.tasks.evidence import Evidence, SeenTensor, Suppression
from qanalyze.graph.deciding import Decision, last_step
from qanalyze.graph.operators import is_op
from qanalyze.graph.parts import joined_parts
from qanalyze.graph.traverse import name_of
from qanalyze.rewrite.opset import opset_of


def gather_evidence(context: ModelContext, decision: Decision, seen: Survey) -> Evidence:
    """The evidence on every output that is judged, with the main output first."""
    describe, feed = partial(_describe, context, decision, seen), seen.first.frame.batch.feed
    specs = resolve_inputs(context.inputs, {})
    tokens = token_input(specs)
    kinds = (spec.name for spec in specs if role_of(spec) == "the token types")
    suppression = None
    for node in (node for node in context.flat.graph if is_op(node, "NonMaxSuppression")):
        boxes, scores = map(name_of, node.inputs[:2])
        if boxes in seen.examples and scores in seen.examples:
            has_centres = bool(node.attributes.get_int("center_point_box", 0))
            suppression = Suppression(describe(boxes), describe(scores), has_centres)
    return Evidence(
        outputs=sorted(map(describe, decision.sources), key=_importance),
        tokens=tokens.name if tokens else None,
        segments=next((name for name in kinds if tokens and np.any(feed.get(name))), None),
        image_size=image_size(feed),
        language=context.language,
        suppression=suppression,
        selected=decision.selected,
    )


def _importance(output: SeenTensor) -> tuple[bool, bool, bool]:
    """A sort key: scores first, then other floats, then classes, then scores that a TopK picks."""
    is_picked = output.is_float and output.step == "TopK"
    return is_picked, not output.is_float, not output.is_named(SCORE_NAMES)


def _describe(context: ModelContext, decision: Decision, seen: Survey, name: str) -> SeenTensor:
    tensor = SeenTensor(name, seen.examples[name], seen.centres[name], name in seen.with_tokens)
    if (value := context.reference.values.get(name)) is None:
        return tensor
    node, moved = last_step(value, partial(is_float_output, context))
    source = node.inputs[0] if node is not None and is_op(node, "Cast") else None
    is_cast = source is not None and tensor.is_float
    if source is not None and is_cast:
        node, moved = last_step(source, partial(is_float_output, context))
    axis = None
    if node is not None and not moved and is_op(node, "Softmax", "LogSoftmax", "TopK"):
        is_old = opset_of(context.flat) < 13 and not is_op(node, "TopK")
        rank = max(np.ndim(seen.first.expected[name]), 1)
        axis = node.attributes.get_int("axis", 1 if is_old else -1) % rank - rank
    sources = decision.sources.get(name, set())
    scores = [t for t in decision.tensors if t.scores and sources == {t.name}]
    return replace(
        tensor,
        step=node.op_type if node else None,
        step_axis=axis,
        is_cast=is_cast,
        is_ranked=any(is_op(n, "ArgMax", "Softmax", "LogSoftmax") for n in value.consumers()),
        parts=len(joined_parts(value)),
        logits=scores[0] if scores else None,
    )
