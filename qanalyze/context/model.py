"""A model with its data and runtime: where every analysis that runs a model starts."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar, cast

import onnx_ir as ir

from qanalyze.context.cache import Cache, is_one_shot
from qanalyze.context.holdout import Holdout
from qanalyze.context.language import LanguageModel, find_caches, find_language_model
from qanalyze.context.opening import DataOpener
from qanalyze.context.rewrites import asked_schemes, rewritten, wanted_rewrites
from qanalyze.context.shapes import fixed_shapes
from qanalyze.context.sources import cached_folder, recorded_models
from qanalyze.context.spelling import check_spelling
from qanalyze.data import DataOptions, Dataset, DataSource
from qanalyze.data.inputs import resolve_inputs
from qanalyze.data.state_patterns import expand_states
from qanalyze.data.synthetic import is_cache
from qanalyze.errors import DataError, ModelError, OptionError
from qanalyze.execute.frame import Padding, choose_mask
from qanalyze.execute.padding_probe import find_padding
from qanalyze.execute.program import Reference
from qanalyze.execute.runtime import CPU, Runtime
from qanalyze.files import named_files
from qanalyze.folder.layout import ModelFolder
from qanalyze.graph.fingerprint import fingerprint
from qanalyze.graph.inputs import Feed, InputSpec, input_specs
from qanalyze.graph.load import LoadedModel, ModelSource, load_model
from qanalyze.graph.masks import mask_tensors
from qanalyze.graph.names import select
from qanalyze.graph.operators import is_op, multiplies
from qanalyze.graph.traverse import all_nodes, inner_nodes, name_of, written
from qanalyze.graph.weights import decoding_casts, is_large, quantized_nodes
from qanalyze.memory import release_memory
from qanalyze.recipes.recipe import LATEST_EDITION, Edition, Recipe, Rewrite, load_recipe
from qanalyze.recipes.targets import load_target
from qanalyze.records import to_plain
from qanalyze.results.base import Skipped
from qanalyze.rewrite.branches import find_branches, inline_branches
from qanalyze.rewrite.lowering import lower
from qanalyze.rewrite.packed.archive import is_archive, load_archive
from qanalyze.rewrite.packed.model import is_packed, unpack_weights
from qanalyze.rewrite.prepare import prepare

T = TypeVar("T")
RANDOM_NOTE = "The inputs are seeded random numbers. Pass real samples with --data."
STAND_IN_NOTE = "The samples are stand-ins ({}), and real ones may differ. Pass those with --data."


def read_model(source: ModelSource) -> LoadedModel:
    """Read a model in any form that the commands take."""
    return load_archive(source)[0] if is_archive(source) else load_model(source)


def runnable_file(loaded: LoadedModel) -> Path | None:
    """A model's file, if onnxruntime can open it as it is."""
    files = loaded.files
    return files[0].absolute() if files and not is_archive(files[0]) else None


def tensor_of(output: ir.Value) -> str:
    """An output's name, or that of the tensor before it if it is a ZipMap or a cast to bfloat16."""
    node = output.producer()
    narrow = is_op(node, "Cast") and output.dtype == ir.DataType.BFLOAT16
    return name_of(node.inputs[0] if node and (narrow or node.op_type == "ZipMap") else output)


_DATASETS = ("data", "timed_data", "calib")
_SMALL_BYTES = 1 << 23  # the weights of a smaller model are not worth several threads
_SIZEABLE_BYTES = 1 << 27  # for a larger model, memory is released between phases
_MOST_WEIGHT_WORKERS = 4
"""The limit is low because each worker holds a few copies of its weight."""


class ModelContext:
    """The float model of one call. Each part is made, or taken from the cache, when first used."""

    def __init__(
        self,
        model: ModelSource,
        data: DataSource = None,
        options: Mapping[str, Any] | None = None,
        cache: Cache | None = None,
    ) -> None:
        given = self.given = options or {}
        recorded = recorded_models(model)
        self.recorded = recorded[0] if len(recorded) == 1 else None
        """The model's entry in a recording, if it has one. Its recorded feeds are the default
        data."""
        self.sources = model, data
        """The model and the data, as the user gave them."""
        if self.recorded is not None:
            model, data = self.recorded.file, self.recorded.data if data is None else data
        self._once: dict[str, Any] = {}
        self.cache = cache or Cache(watch=False)
        self.recipe = None if given.get("recipe") is None else load_recipe(given["recipe"])
        target = given.get("target") or (self.recipe or Recipe()).target
        self.target = load_target(target, self.edition)
        # A recipe of an older edition is not checked, so that it still gives its model.
        if self.edition > 2:
            check_spelling(self.target)
        self._runtime = replace(Runtime.of(given), deployed_on=self.target.runtime)
        names = {field.name for field in fields(DataOptions)}
        self.options = DataOptions(**{key: given[key] for key in given if key in names})
        self.named_files = named_files({**given, "data": data})
        calib = given.get("calib")
        self.has_data = data is not None or calib is not None
        self._calib_given, self._is_labelled = calib is not None, given.get("labels") is not None
        self._model, self._mask = model, given.get("mask")
        self._data: DataSource = calib if data is None else data
        self._calib: DataSource = None if data is None else calib

    def once(self, name: str, make: Callable[[], T]) -> T:
        """A value that depends on this call's options, and so is made only once within it."""
        if name not in self._once:
            self._once[name] = make()
        return cast(T, self._once[name])

    def with_options(self, **changes: Any) -> "ModelContext":
        """A new context for the same model and data, which shares the work that is cached."""
        return ModelContext(*self.sources, {**self.given, **changes}, self.cache)

    @cached_property
    def folder(self) -> ModelFolder | None:
        """The folder or the repository, if the model was given as one."""
        return cached_folder(self._model, self.cache)

    @cached_property
    def loaded(self) -> LoadedModel:
        """The model as it was given."""
        source = self._model if self.folder is None else self.folder.path(self.folder.main)
        stamp = self.cache.stamp(source)
        return self.cache.get("model", stamp, partial(read_model, source), lambda m: m.files)

    @cached_property
    def runtime(self) -> Runtime:
        """The settings of its sessions."""
        runtime = replace(self._runtime, low_memory=is_large(self.loaded.model))
        # Reuse the cached object, as the cached sessions have recorded their providers in it.
        return self.cache.get("runtime", runtime, lambda: runtime)

    @cached_property
    def inputs(self) -> list[InputSpec]:
        """The inputs that the data must fit.

        A second model may narrow them before data is opened.
        """
        return input_specs(self.loaded.model)

    @cached_property
    def mask(self) -> str | None:
        """The input that marks padding."""
        return choose_mask(self._mask, self.inputs)

    @cached_property
    def padding(self) -> Padding | None:
        """The positions that stay out of every range and figure."""
        if self.mask is None:
            return None
        datasets = list(dict.fromkeys([self.data, self.calib]))
        source, named = (self.reference, chain(*datasets), self.mask), self._mask is not None
        find = partial(find_padding, *source, self.outputs(), named=named)
        return self.cache.get("padding", (self.reference, datasets, self.mask, named), find)

    @property
    def fingerprint(self) -> str:
        """The fingerprint by which a recipe recognises its model."""
        return self.cache.get("fingerprint", self.loaded, lambda: fingerprint(self.loaded.model))

    def release_memory(self) -> None:
        """Give memory back between two phases of work, if the model is large enough to matter."""
        if self.runtime.low_memory or self.loaded.size > _SIZEABLE_BYTES:
            release_memory()

    @property
    def weight_workers(self) -> int:
        """How many weights to work on at once.

        Threads on small ones would only fight for the GIL.
        """
        is_medium = self.loaded.size > _SMALL_BYTES and not self.runtime.low_memory
        return min(self.runtime.workers, _MOST_WEIGHT_WORKERS) if is_medium else 1

    @cached_property
    def quantized_nodes(self) -> list[str]:
        """The nodes that show the model to be quantized already. Codebooks do not count."""
        if (found := quantized_nodes(self.prepared.graph)) or is_packed(self.loaded.model):
            return found
        return decoding_casts(self.loaded.model.graph)  # `prepared` has folded those away

    def require_float(self, model: ir.Model | None = None) -> None:
        """Refuse a model that is quantized already. `model` is a form of it to look at instead."""
        if found := self.quantized_nodes if model is None else quantized_nodes(model.graph):
            raise ModelError(
                f"{self.loaded.name} is already quantized: it has the node {found[0]!r}. Pass the "
                f"float model, or run `qanalyze compare FLOAT.onnx {self.loaded.name}`."
            )

    @cached_property
    def data(self) -> Dataset:
        """The samples that are measured. Without `--data`, they are generated or random."""
        slot = "first data" if self.options.keep_first else "data"
        return self._open(slot, self._data, stand_in=not self._is_labelled)

    @cached_property
    def timed_data(self) -> Dataset:
        """The inputs for timing: the data, or else random inputs, which serve as well for that."""
        if self.has_data:
            return self.data
        return self._open("random data", None, self.options.without_preparation)

    @cached_property
    def has_stand_ins(self) -> bool:
        """Whether generated pictures or text replace the data, and the model runs on them."""
        try:
            return not self.has_data and self.data.stand_in
        except (DataError, ModelError):
            return False

    @cached_property
    def has_samples(self) -> bool:
        """Whether there are samples for the steps to learn from.

        Generated samples count if `--stand-in` asks for them, or if the ranges must come from them
        anyway.
        """
        if self.has_data:
            return True
        if self.given.get("stand_in") and not self.data.stand_in:
            raise OptionError(
                "--stand-in has samples only for models that take colour images, or text with a "
                f"tokenizer, and none that suit {self.loaded.name}. Pass real ones with --data."
                + "".join(f" {note}" for note in self.data.source.notes)
            )
        return bool(self.given.get("stand_in") or self.needs_ranges) and self.data.stand_in

    @property
    def needs_ranges(self) -> bool:
        """Whether the options ask for activation ranges that no recipe brings."""
        return self.recipe is None and (
            self.given.get("activation_bits") is not None
            or any(scheme.activations.needs_range for scheme in asked_schemes(self.given))
        )

    def with_first_samples(self) -> "ModelContext":
        """The same model, on the first samples of the data in place of those that are drawn."""
        if self.options.samples is None or not self.has_data or is_one_shot(self._data):
            return self
        return self.with_options(keep_first=True)

    @cached_property
    def calib(self) -> Dataset:
        """The calibration data. It is the same object as `data`, unless `--calib` was given."""
        if self._calib is None or self._calib is self._data:
            return self.data
        return self._open("calib", self._calib, replace(self.options, keep_first=False))

    @cached_property
    def holdout(self) -> Holdout:
        """Splits the data into the samples that calibrate and those that are held out."""
        fixed = self.target.static_shapes  # a batch then cannot be divided
        return Holdout(self.cache, lambda feed: not fixed and self.opener.refusal(feed) is None)

    @cached_property
    def fit(self) -> Dataset:
        """The samples that set the ranges: `calib` if it was given, or else most of `data`."""
        return self.calib if self._calib_given else self.holdout.calibrating(self.data)

    @cached_property
    def prepared(self) -> ir.Model:
        """The model in its plain form, with its control flow."""

        def make() -> ir.Model:
            model = self.loaded.model
            if is_packed(model):
                model = unpack_weights(model, self.runtime)[0]
            return prepare(model, self.runtime)

        return self.cache.get("prepared", (self.loaded, self.runtime), make)

    @cached_property
    def nested(self) -> ir.Model:
        """`prepared`, as quantizing and the target need it. Written models derive from this one."""
        model = self._rewritten[0]
        if self.target.placement != "everything" and not self.target.static_shapes:
            return model
        arguments = model, self.shapes, self.target, self.runtime, self.edition
        return self.cache.get("lowered", arguments, lambda: lower(*arguments))

    @property
    def rewrites(self) -> list[Rewrite]:
        """The rewrites that changed the model, as a recipe records them."""
        return list(self._rewritten[1])

    @cached_property
    def _rewritten(self) -> tuple[ir.Model, list[Rewrite]]:
        if self.recipe is not None:
            wanted = list(self.recipe.rewrites)
        else:
            on_cpu = self.runtime.provider == CPU
            wanted = wanted_rewrites(self.given, self.target, on_cpu=on_cpu)
        arguments = self.prepared, wanted
        return self.cache.get("rewritten", arguments, lambda: rewritten(*arguments))

    def for_scheme(self, scheme: str | None) -> "ModelContext":
        """The context of one among several schemes, which may need other rewrites."""
        other = self.with_options(scheme=scheme)
        is_alike = other.rewrites == self.rewrites and other.has_samples == self.has_samples
        return self if is_alike else other

    @property
    def edition(self) -> Edition:
        """The edition of the quantization rules to follow.

        It is the latest, unless a recipe that has already made a model names an older one.
        """
        if (recipe := self.recipe) is None:
            return LATEST_EDITION
        needs_no_ranges = recipe.model is not None and not recipe.default.activations.needs_range
        return recipe.edition if recipe.ranges or needs_no_ranges else LATEST_EDITION

    @cached_property
    def shapes(self) -> dict[str, list[int]]:
        """The input shapes, if the target needs them fixed.

        They come from the data or the recipe.
        """
        if not self.target.static_shapes:
            return {}
        if self.recipe and self.recipe.shapes and not self.has_data:
            return self.recipe.shapes
        datasets = list(dict.fromkeys([self.data, self.calib])) if self.has_data else []
        find = partial(fixed_shapes, self.inputs, datasets, self.options, self.target.name)
        return self.cache.get("shapes", (self.inputs, datasets, self.options), find)

    @cached_property
    def language(self) -> LanguageModel | None:
        """Its tokens and logits, if it is a language model."""
        find = partial(find_language_model, self.prepared, self.inputs, self.opener.run)
        return self.cache.get("language", (self.prepared, self.inputs), find)

    @cached_property
    def states(self) -> dict[str, str]:
        """For each input that carries a state or a cache, the output that feeds it."""
        inputs = [spec.name for spec in self.inputs]
        outputs = list(map(name_of, self.loaded.model.graph.outputs))
        given = expand_states(self.options.states, inputs, outputs)
        return find_caches(self.inputs, outputs) | given

    @cached_property
    def sample_feed(self) -> Feed:
        """One feed to try a model on. Without data it is random, and no result mentions that."""
        if self.has_data:
            return next(iter(self.calib)).feed
        return next(iter(self._open("random data", None, self.options.without_preparation))).feed

    @property
    def has_branches(self) -> bool:
        """Whether the data decides which nodes run."""
        return any(node.op_type == "If" for node in self.nested.graph)

    @cached_property
    def branches(self) -> dict[str, bool]:
        """The If nodes that take the same branch on all the data, with True for the then branch."""
        if not self.has_branches:
            return {}
        arguments = self.nested, list(dict.fromkeys([self.data, self.calib])), self.runtime
        return self.cache.get("branches", arguments, lambda: find_branches(*arguments))

    @cached_property
    def flat(self) -> ir.Model:
        """`nested` with `branches` inlined. Its nodes are the ones that get rows in a result."""
        arguments = self.nested, self.branches
        return self.cache.get("flat", arguments, lambda: inline_branches(*arguments))

    @cached_property
    def reference(self) -> Reference:
        """`flat`, cut into segments for the paired executor."""
        make = partial(Reference, self.flat, self.runtime, None, self.states)
        return self.cache.get("reference", (self.flat, self.states), make)

    @cached_property
    def original(self) -> ir.Model:
        """The user's own model, run whole for the expected values of `lowered_tensors`."""
        return self.flat if self.nested is self.prepared else self.prepared

    @cached_property
    def lowered_tensors(self) -> frozenset[str]:
        """The tensors of `reference` that lowering may have changed, and that `original` has.

        A figure about one of them must compare with `original`. `softened_tensors` are left out.
        """
        if self.nested is self.prepared:
            return frozenset()
        before, after = (set(map(name_of, written(m.graph))) for m in (self.prepared, self.flat))
        return frozenset((before & after) - self.softened_tensors)

    @cached_property
    def softened_tensors(self) -> frozenset[str]:
        """The masks, and sums with one, whose sentinels lowering has changed on purpose.

        Only the Softmax after them can be compared with `original`, so none may decide a verdict.
        """
        if self.nested is self.prepared:
            return frozenset()
        before, after = (mask_tensors(model.graph) for model in (self.prepared, self.nested))
        return frozenset(before.keys() - after.keys() - set(self.outputs()))

    def outputs(self, patterns: str | Sequence[str] | None = None) -> list[str]:
        """The tensors that stand for the model: its outputs, or those that `--output` picks."""
        if not patterns:
            return list(dict.fromkeys(map(tensor_of, self.nested.graph.outputs)))
        known = [*self.outputs(), *self.reference.stage]
        return select(patterns, known, "--output", "output or tensor")

    def unreached(self, measured: Collection[str] = ()) -> list[Skipped]:
        """List the nodes in loop bodies and in branches not inlined, except the `measured`."""
        top = {*map(name_of, self.flat.graph), *measured}
        held: dict[str, str] = {}
        for node in self.flat.graph:
            inner = list(map(name_of, inner_nodes(node)))
            why = "which is measured as a whole" if top.isdisjoint(inner) else "with no figures"
            held |= dict.fromkeys(inner, f"inside the {node.op_type} {node.name!r}, {why}")
        untaken = "not needed by the branches that this data takes"
        return [
            Skipped(name=name, reason=held.get(name, untaken))
            for name in map(name_of, all_nodes(self.nested.graph))
            if name not in top and name not in self.branches
        ]

    def layers_outside(self, model: ir.Model) -> list[str]:
        """The MatMul, Gemm and Conv nodes that are not in the main graph of the inlined `model`."""
        reached = set(map(name_of, model.graph))
        products = map(name_of, filter(multiplies, all_nodes(self.nested.graph)))
        return [name for name in products if name not in reached]

    def result_fields(
        self, notes: Sequence[str] = (), files: Iterable[Path] = (), **settings: Any
    ) -> dict[str, Any]:
        """The fields that every result has.

        Call it after the work. `files` are further input files.
        """
        used = list(dict.fromkeys(vars(self)[k] for k in _DATASETS if k in vars(self)))
        told = [RANDOM_NOTE] if any(dataset.random for dataset in used) else []
        told += [STAND_IN_NOTE.format(dataset.description) for dataset in used if dataset.stand_in]
        if self.folder is not None and len(self.folder.names) > 1 and self.folder.chosen is None:
            told.append(
                f"Of the models in the folder, {self.folder.main} was taken as the float one."
            )
        told += [note for dataset in used for note in dataset.notes]
        if self.mask is not None and vars(self).get("padding", True) is None:
            told.append(
                f"Every position counts, as the model does not ignore those that {self.mask!r} "
                "marks as padding."
            )
        common = {
            "model": self.loaded.name,
            "data": used[0].description if used else None,
            "calib": used[1].description if len(used) > 1 else None,
            "random_inputs": any(dataset.random or dataset.stand_in for dataset in used),
            "stand_in": any(dataset.stand_in for dataset in used),
            **{k: v for k, v in to_plain(self.options).items() if k != "keep_first"},
            "tokenizer": self.options.tokenizer and Path(self.options.tokenizer).name,
            "mask": self.mask,
            "provider": self.runtime.provider,
            "provider_option": dict(self.runtime.provider_options),
            "threads": self.runtime.threads,
            "custom_ops": [Path(library).name for library in self.runtime.custom_ops],
        }
        return {
            "settings": to_plain(common | settings),
            "environment": self.runtime.describe(),
            "notes": list(dict.fromkeys([*told, *self.runtime.notes, *notes])),
            "_inputs": (
                *self.loaded.files,
                *(file for d in used for file in d.files),
                *self.named_files,
                *files,
            ),
        }

    @cached_property
    def opener(self) -> DataOpener:
        """Opens the data, and finds the tokenizer and the other files beside the model."""
        return DataOpener(
            self.loaded,
            self.runtime,
            self.cache,
            self.options.tokenizer,
            lambda: self.prepared,
            self._is_decoder,
            lambda: self.language,
        )

    def _open(
        self,
        slot: str,
        source: DataSource,
        options: DataOptions | None = None,
        *,
        stand_in: bool = False,
    ) -> Dataset:
        _ = self.mask  # a wrong --mask is refused before any data is read
        # Labels are for whole samples, and not for a decoder's steps.
        states = {} if self._is_labelled and not self.options.states else self.states
        # Images in the data and in the calibration data are normalised alike.
        follows_data = slot == "calib" and isinstance(source, str | os.PathLike)
        inferred = self.data.source.inferred if follows_data else None
        options = options or self.options
        return self.opener.open(
            slot, source, self.inputs, options, states, inferred, stand_in=stand_in
        )

    def _is_decoder(self) -> bool:
        return self.language is not None or any(map(is_cache, resolve_inputs(self.inputs, {})))
