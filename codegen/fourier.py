"""The calls that make one complex transform. Each target's `fourier` header has the routines."""

from __future__ import annotations

from typing import NamedTuple

from lanec.ir.fourier import Transform

BUFFERS = ("points", "spare")  # each has `size` real parts, then as many imaginary ones


class Call(NamedTuple):
    routine: str
    sizes: tuple[int, ...]
    pointers: tuple[str, ...]


def calls_for(transform: Transform, table: str) -> tuple[list[Call], str, str]:
    """The calls, which start from the first of `BUFFERS`; the buffer that then has the result; and the other."""
    calls: list[Call] = []
    held, free = BUFFERS

    def run_passes() -> None:
        nonlocal held, free
        for *sizes, factors in transform.passes:
            calls.append(Call("lc_fft_pass", tuple(sizes), (held, free, f"{table} + {factors}")))
            held, free = free, held

    def weigh(count: int, factors: int, conjugate: bool) -> None:
        calls.append(Call("lc_fft_weigh", (count, transform.size, int(conjugate)), (held, f"{table} + {factors}")))

    if transform.size == transform.points:
        run_passes()
        return calls, held, free
    # The inverse transform of the convolution is a forward one between two conjugations.
    weigh(transform.points, transform.chirp, conjugate=False)
    run_passes()
    weigh(transform.size, transform.chirp + 2 * transform.points, conjugate=True)
    run_passes()
    weigh(transform.points, transform.chirp, conjugate=True)
    return calls, held, free
