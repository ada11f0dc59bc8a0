"""Builds all that a compiled lane loads, or finds it in the build cache without parsing the program."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from lanec.base import cache as build_cache
from lanec.base.cache_owners import claim
from lanec.base.keys import ROOT, digest, own_digest
from lanec.base.progress import progress
from lanec.ir.formats import FORMATS, KEY_BLOCK, check_f16_range
from lanec.ir.graph import Tensor
from lanec.ir.interpreter import Constants
from lanec.ir.kernels.storage import element_size
from lanec.ir.plan import Plan
from lanec.lang.sources import are_current, source_of
from lanec.weights import packing
from lanec.weights.digests import checkpoint_digests, digests_entry
from lanec.weights.packing import Packed, Panels, Pieces, Shrinker, Spills
from lanec.weights.recipes import Recipe, recipe_for

from ..model.model import Model
from ..model.options import RUN_TIME_OPTIONS

if TYPE_CHECKING:
    from lanec.ir.pipeline import Compiled

Blob = str | np.ndarray  # the name of a cache entry, or the bytes themselves where the weights have no file


class Builder(Protocol):
    """A target's part of a build."""

    @property
    def identity(self) -> str: ...

    @property
    def panels(self) -> Panels: ...

    def generate(self, compiled: Compiled, formats: Sequence[str]) -> tuple[Any, Mapping[str, Callable[[], Path]]]:
        """Plain data for the back end, and jobs that each build one cache entry."""


class Build(NamedTuple):
    plan: Plan
    files: Mapping[str, str | None]  # the digest of each file that the program was read from
    variables: Mapping[str, str | float]
    notices: list[str]
    matrices: list[Packed]
    generated: Any
    libraries: Mapping[str, str]  # the names of the cache entries that the builder's jobs made
    weights: Blob
    constants: Blob  # then the dense state's starting contents
    survey: str | None  # the entry that says which matrices are shrunk, for other plans of the same weights
    reused: bool = False  # whether it was found in the cache

    @property
    def entries(self) -> list[str]:
        names = (*self.libraries.values(), self.weights, self.constants, self.survey)
        return [name for name in names if isinstance(name, str)]


def contents(blob: Blob) -> np.ndarray:
    return packing.mapped(build_cache.cache_folder() / blob) if isinstance(blob, str) else blob


def build_or_load(model: Model, builder: Builder, shrinker: Shrinker | None = None) -> Build:
    if model.checkpoint.identity is None:
        with _head_start(model, shrinker):
            return _build(model, builder, shrinker, None)
    key = build_key(model, builder)
    name = f"lanec-plan-{key}"
    if (path := build_cache.find(name)) and _is_current(found := pickle.loads(path.read_bytes())):
        build: Build = found._replace(reused=True)
    else:
        with _head_start(model, shrinker):
            build = _build(model, builder, shrinker, key)
        build_cache.entry(name, lambda path: path.write_bytes(pickle.dumps(build)), refresh=True)
    claim(model.checkpoint.name, [name, digests_entry(model.checkpoint), *build.entries])
    return build


def build_key(model: Model, builder: Builder) -> str:
    """Covers every field of the model, but the options that no build reads. `Build.files` covers the text on disk."""
    options = {name: value for name, value in vars(model.options).items() if name not in RUN_TIME_OPTIONS}
    parts = {field.name: getattr(model, field.name) for field in fields(Model)} | {"options": options}
    parts["checkpoint"] = model.checkpoint.identity, model.checkpoint.label, model.checkpoint.config
    # A plan names the files that it was made from, so each install has its own.
    return digest(own_digest(), ROOT, builder.identity, source_of(model.program).path, parts, opaque=True)


def _is_current(build: Build) -> bool:
    return are_current(build.files) and all(build_cache.find(name) for name in build.entries)


@contextmanager
def _head_start(model: Model, shrinker: Shrinker | None) -> Iterator[None]:
    """A shrinker's kernels take longest to build, so they start before the plan and the survey, if they are likely.

    A job that fails here fails again where its result is needed.
    """
    from concurrent.futures import ThreadPoolExecutor

    stored = (x for x in model.sources.values() if len(x.shape) > 1 and x.format in FORMATS)
    likely = shrinker and any(shrinker.takes(FORMATS[model.options.quant or x.format], x.shape[-1]) for x in stored)
    with ThreadPoolExecutor(2) as compilers:
        for job in shrinker.builds() if shrinker and likely else ():
            compilers.submit(job)
        yield


def _build(model: Model, builder: Builder, shrinker: Shrinker | None, key: str | None) -> Build:
    from concurrent.futures import ThreadPoolExecutor

    from lanec.ir.pipeline import compile_steps

    job, sources = model.job(), model.sources
    with progress("Compiling"):
        compiled = compile_steps(model.graphs, model.cache_format, job, model.captured)
    quant, formats = model.options.quant, model.target.formats
    recipes = [recipe_for(m.tensor, sources, quant if m.multiplied else None, formats) for m in compiled.matrices]
    keys = packing.keys_of(recipes)
    distinct, threads = dict(zip(keys, recipes, strict=True)), model.options.threads
    packing_key = _packing_key(model, builder.panels, list(distinct))
    survey, shrunk = _survey(distinct, shrinker, threads, key and packing_key)
    placed = packing.lay_out(distinct, builder.panels, shrinker, shrunk)
    places = [placed[x].place for x in keys]
    generated, jobs = builder.generate(compiled, [place.layout for place in places])

    def blob(name: str, size: int, pieces: Pieces) -> Blob:
        return packing.blob_in_cache(name, size, pieces).name if key else packing.blob_in_memory(size, pieces)

    with ThreadPoolExecutor(4) as compilers:
        building = {name: compilers.submit(job) for name, job in jobs.items()}
        weights = blob(
            f"lanec-weights-{digest(packing_key, shrunk)}",
            max((place.offset + place.size for place in places), default=0),
            lambda: packing.panels_of(list(placed.values()), builder.panels, shrinker, threads),
        )
        constants = blob(
            f"lanec-constants-{digest(key, model.lifted.sources)}",
            compiled.plan.constant_bytes + _starts_bytes(compiled),
            lambda: _constants(compiled, model),
        )
        with progress("Building kernels"):
            libraries = {name: future.result().name for name, future in building.items()}
    converted = (source.notice for source in sources.values() if source.notice and not source.transposed)
    notices = [*model.notices(job), *converted, *(notice for recipe in recipes for notice in recipe.notices)]
    return Build(
        compiled.plan,
        model.lifted.sources,
        model.lifted.variables,
        list(dict.fromkeys(notices)),
        places,
        generated,
        libraries,
        weights,
        constants,
        survey,
    )


def _survey(
    recipes: Mapping[str, Recipe], shrinker: Shrinker | None, threads: int, key: str | None
) -> tuple[str | None, dict[str, Spills]]:
    """The name of the survey's cache entry, if it has one, and the spills of the matrices to shrink."""
    taken = {name: x for name, x in recipes.items() if shrinker and shrinker.takes(x.format, x.shape[-1])}
    if not shrinker or not taken:
        return None, {}
    shrinker.load()
    survey = partial(packing.survey, taken, shrinker, threads)
    name = key and f"lanec-survey-{digest(key, shrinker.name)}"
    return name, build_cache.remembered(name, survey) if name else survey()


def _packing_key(model: Model, panels: Panels, recipes: list[str]) -> str:
    """Packed weights are large, so they go by the tensors' contents: a moved or touched checkpoint keeps them."""
    contents = checkpoint_digests(model.checkpoint)
    tensors = [(name, x.key, x.shape, x.format, contents[name]) for name, x in model.checkpoint.tensors.items()]
    layout = Path(inspect.getfile(panels.to_panels)).read_bytes()  # it may be another package's
    return digest(own_digest(), layout, tensors, recipes)


def _starts_bytes(compiled: Compiled) -> int:
    slabs = (compiled.plan.state.slabs[x.name] for x in compiled.state if x.initial or x.sources)
    return max((slab.offset + slab.size * element_size(slab.element) for slab in slabs), default=0)


def _constants(compiled: Compiled, model: Model) -> Iterator[tuple[int, np.ndarray]]:
    constants = Constants(lambda x: model.sources[x].values())

    def value_of(x: Tensor) -> np.ndarray:
        value = constants[x]
        constants.forget_large()
        return value

    for x, offset in compiled.constants:
        yield offset, value_of(x)
    for x in sorted(compiled.state, key=lambda x: compiled.plan.state.slabs[x.name].offset):
        if x.initial or x.sources:
            slab, value = compiled.plan.state.slabs[x.name], value_of(x)
            memory = np.zeros(slab.size * element_size(slab.element), np.uint8)
            view = slab._replace(offset=0).view(memory)
            if slab.order != "plain":
                value = np.pad(value, [(0, -len(value) % KEY_BLOCK), *[(0, 0)] * (value.ndim - 1)])
            if slab.element == "f16":
                check_f16_range(value)
            view[...] = value.reshape(view.shape)
            yield compiled.plan.constant_bytes + slab.offset, memory
