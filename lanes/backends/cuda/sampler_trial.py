"""The self-test's part for the sampler: each of its paths, on logits whose right answers are plain."""

from __future__ import annotations

import numpy as np

from lanec.codegen.abi import ROW, ROW_COUNTS, SAMPLER_THREADS

from ..optional import Penalties, RowSampling, Sampled
from .memory import StreamMemory
from .sampling import DeviceSampler

SIZE = 4 * SAMPLER_THREADS + 77
# Together these weigh 3% of the row, so a filter that fails is soon seen. All but one are one thread's, which meets the
# loser of the tie before two of the top four: if it lists that too, no order of threads hides it.
LIKELIEST = [5 + 2 * SAMPLER_THREADS, 5, 5 + 4 * SAMPLER_THREADS, 700, 5 + SAMPLER_THREADS]
LOGITS = [3.5, 3.25, 3.0, 2.5, 2.5]
FILTERED = (RowSampling(1, top_k=4), RowSampling(1, top_p=0.024), RowSampling(1, min_p=0.3))  # each keeps the five


def sampler_fault(sampler: DeviceSampler, memory: StreamMemory) -> str:
    """What is wrong with the sampler; empty if nothing is."""
    logits = np.random.default_rng(0).uniform(-0.5, 0.5, SIZE).astype(np.float32)
    logits[LIKELIEST] = LOGITS
    span, fed = memory.holding(logits, "the self-test"), memory.zeros(ROW.size * (ROW_COUNTS + 1), "the self-test")

    def run(rows: list[RowSampling], steps: int = 1) -> list[Sampled]:
        choices = sampler.upload([(row, span.address) for row in rows], SIZE, steps)
        token, *sequence = range(fed.address, fed.address + fed.size, ROW.size)
        for _ in range(steps):
            memory.stream.launch(sampler.launch(len(rows), token=token, sequence=sequence))
        return choices()

    drawn = {x.token for x in run([row._replace(seed=n) for n, row in enumerate(2 * FILTERED)])}
    if not drawn <= {*LIKELIEST} or len(drawn) == 1:
        return f"the sampler chose tokens {sorted(drawn)}, which are not a draw from the likeliest"

    # The mask takes the first, and the penalties the second and third. The fourth wins a tie, and then it is penalised.
    mask = np.packbits(np.arange(SIZE) != LIKELIEST[0], bitorder="little")
    seen, shifted = np.array(LIKELIEST[1:2]), np.array(LIKELIEST[2:3])
    penalties = Penalties(2.0, 0.5, 0.25, seen, written=seen[:0], shifted=shifted, shifts=np.array([-1.0]))
    burst = run([RowSampling(top=4, penalties=penalties, mask=mask)], steps=2)
    if (tokens := [x.token for x in burst]) != LIKELIEST[3:]:
        return f"the sampler chose tokens {tokens} under a mask and penalties, not {LIKELIEST[3:]}"
    top, total = list(zip(LIKELIEST, LOGITS, strict=True))[:4], np.exp(logits - LOGITS[0], dtype=np.float64).sum()
    if not all((x.logit, x.largest, x.top) == (2.5, LOGITS[0], top) and abs(x.sum / total - 1) < 1e-5 for x in burst):
        return "the sampler's log-probabilities are wrong"
    data = memory.read(fed)
    if data.view(np.int32)[0] != tokens[-1] or (data.view(ROW.dtype)["pos"][1:] != len(tokens)).any():
        return "the sampler did not feed its token and position to the next step"
    return ""
