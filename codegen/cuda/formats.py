"""Declares the formats that `native/octets.cuh` reads, with their traits and tables."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lanec.ir.formats import FORMATS, Format

from .. import octets
from ..printing import Lines
from .source import constants, struct


def declare_formats(names: Iterable[str]) -> Lines:
    lines = [line for name in sorted(set(names)) if FORMATS[name].octets for line in _declared(FORMATS[name])]
    return ['#include "octets.cuh"', *lines] if lines else []


def _declared(format: Format) -> Lines:
    name, traits, (levels, grid) = format.name, octets.traits(format), octets.tables(format)
    members = constants(BLOCK=format.block, **{key: x for key, x in traits.items() if isinstance(x, int)})
    members += [f"static constexpr float {key} = {x};" for key, x in traits.items() if isinstance(x, float)]
    words = ", ".join(map(hex, np.array(levels, np.int8).view(np.uint32)))
    members.append(f"static LC_INLINE lc_words levels() {{ return {{{{{words}}}}}; }}")
    members.append(f"static LC_INLINE const uint32_t *grid() {{ return lc_grid_{name}; }}")
    return [
        f"__device__ const uint32_t lc_grid_{name}[] = {{{', '.join(map(hex, grid))}}};",
        *struct(f"lc_traits_{name}", members),
        f"using lc_format_{name} = lc_octet_format<lc_traits_{name}>;",
    ]
