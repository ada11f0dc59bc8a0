"""The most that this machine's cores can read and multiply."""

from __future__ import annotations

from lanec.base.errors import Error
from lanec.codegen.cpu.toolchain import Toolchain
from lanec.lanes.backends.cpu.native import Pool, interface
from lanec.weights.packing import anonymous

PROBE_BYTES = 512 << 20  # well past any cache


def measure_limits(threads: int) -> dict[str, float]:
    """Bytes read, and f32 and int8 multiply-adds, a second."""
    pool, ffi = Pool(Toolchain.for_host().runtime(), threads), interface()
    memory = anonymous(PROBE_BYTES)
    memory.fill(0x3C)  # pages that were never written all show one page of zeros; as f32, this is a normal number
    rates = ffi.new("double[3]")
    if pool.library.lc_measure(pool.handle, ffi.from_buffer(memory), memory.nbytes, rates):
        raise Error(f"the system refused {threads} threads", "lower `threads`")
    return dict(zip(("bandwidth", "f32", "int8"), rates, strict=True))
