"""Declares the formats that `native/octets.cuh` and `native/grouped.cuh` read, with their traits and tables."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from lanec.ir.formats import FORMATS, Format

from .. import octets
from ..printing import Lines
from .source import constants, struct


def declare_formats(names: Iterable[str]) -> Lines:
    names = sorted(set(names))
    lines = [line for name in names if FORMATS[name].octets for line in _declared(FORMATS[name])]
    aliases = [
        f"using lc_format_{x.name} = lc_grouped_format<lc_codes_{own.codes}, {x.block}, lc_scales_{own.scales}>;"
        for x in (FORMATS[name] for name in names)
        if (own := x.grouped)
    ]
    return ['#include "octets.cuh"', *lines] * bool(lines) + ['#include "grouped.cuh"', *aliases] * bool(aliases)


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
