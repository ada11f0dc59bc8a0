"""The format of each tensor in the file: the one in which a lane with the same `quant` would multiply by it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from lanec.base.errors import Error
from lanec.ir.constants import stored_behind
from lanec.ir.graph import Tensor
from lanec.ir.ops import Transpose
from lanec.ir.pipeline import compile_steps
from lanec.lanes.model.model import Model
from lanec.weights import gguf_extras as extras
from lanec.weights.gguf_writing import TYPES
from lanec.weights.rearranged import Named, transposed
from lanec.weights.recipes import Recipe, keep_blocks, recipe_for
from lanec.weights.source import INTEGERS
from lanec.weights.text_files import bundled

from .contents import Contents


class Use(NamedTuple):
    format: str
    transposed: bool = False


def in_formats(contents: Contents, original: Model, quant_embeddings: bool) -> tuple[Contents, list[str]]:
    """Also gives the embeddings that are not converted. A tensor whose uses want different formats keeps its own."""
    model, quant = contents.read_back(original), original.options.quant
    is_own = contents.metadata["general.architecture"] == extras.ARCHITECTURE
    compiled = compile_steps(model.graphs, model.cache_format, model.job(), model.captured)

    def behind(x: Tensor) -> set[str]:
        return {name for declared in stored_behind([x]) for name in model.sources[declared].stored}

    uses: dict[str, set[Use | None]] = defaultdict(set)
    for x in (*(x for x, _ in compiled.constants), *compiled.state):
        for name in behind(x):
            uses[name].add(None)
    multiplied, tables = set[str](), set[str]()
    for matrix in compiled.matrices:
        recipe = recipe_for(matrix.tensor, model.sources, quant, model.target.formats)
        use = _use(recipe, is_own) if quant and (matrix.multiplied or quant_embeddings) else None
        for name in behind(matrix.tensor):
            uses[name].add(use)
            (multiplied if matrix.multiplied else tables).add(name)

    tensors, turned = {}, []
    any_format = tuple(bundled("gguf.json")["writing"]["embeddings"])
    for name, source in contents.tensors.items():
        use = next(iter(uses[name])) if len(uses[name]) == 1 and len(source.shape) > 1 else None
        is_plain = len(source.shape) < 2 or not (name in multiplied or name.endswith(any_format))
        if is_plain and not is_own and not contents.is_copy:  # llama.cpp's other kernels take only 32 bits
            tensors[name] = Named(name, source, "i32" if source.format in INTEGERS else "f32")
        elif use:
            tensors[name] = Named(name, transposed(source.base) if use.transposed else source, use.format)
            turned += [name] * use.transposed
        elif source.format in TYPES:
            tensors[name] = source
        elif quant:
            tensors[name] = Named(name, source, "f32")
        else:
            raise Error(f"`{name}` is {source.format}, which a GGUF file cannot hold", "give `--quant`, such as q8_0")
    kept = [name for name in tables if quant and tensors[name].format == contents.tensors[name].format != quant]
    result = replace(contents, tensors=tensors).with_keys({extras.TRANSPOSED: turned} if turned else {})
    return result, [] if quant_embeddings else kept


def _use(recipe: Recipe, may_transpose: bool) -> Use | None:
    """None if the matrix is computed, or cut out of its tensor across the blocks."""
    if recipe.source is None:
        return None
    views, format, shape = list(recipe.views), recipe.format, recipe.source.shape
    turn = may_transpose and bool(views) and isinstance(views[0], Transpose) and views[0].axes in ((1, 0), (0, 2, 1))
    fits = len(shape) > 1 and shape[-1 - turn] % format.block == 0 and keep_blocks(views[turn:], format.name)
    return Use(format.name, turn) if fits else None
