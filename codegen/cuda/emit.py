"""Hands a piece of scheduled code to its family of kernels."""

from __future__ import annotations

from lanec.ir.kernels.code import MatmulCode, StagesCode

from .attention import emit_attention
from .kernels import Kernel
from .matmul import emit_matmul
from .source import Source, Variant
from .stages import emit_stages


def emit(variant: Variant, name: str, arch: int, precision: str) -> tuple[str, Kernel]:
    source = Source(variant, name, arch, precision)
    code = variant.code
    if isinstance(code, StagesCode):
        kernel = emit_stages(source, code)
    elif isinstance(code, MatmulCode):
        kernel = emit_matmul(source, code)
    else:
        kernel = emit_attention(source, code)
    return "\n".join(source.lines), kernel
