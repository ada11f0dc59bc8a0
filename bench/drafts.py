"""Models the speed-up that a draft gives at each rate of acceptance, from measured costs. No trained draft is run.

It times one eighth of Qwen3.5-4B's layers and vocabulary with the whole prediction layer, on random weights.
"""

import time
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np

import lanec
from lanec.lanes.backends.cpu import CpuBackend
from lanec.lanes.state.drafts import check_drafts, reject

from .common import Record, load_results, options, save_result
from .tables import Results, method, table

PARTS = 8
CONFIG = {
    **{"model_type": "qwen3_5_text", "hidden_size": 2560, "intermediate_size": 9216, "tie_word_embeddings": True},
    **{"num_hidden_layers": 32 // PARTS, "vocab_size": 248320 // PARTS},
    **{"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 256},
    **{"linear_num_key_heads": 16, "linear_num_value_heads": 32},
}
QUANT, PROMPT, LONGEST, REPEATS = "q4_0", 256, 5, 5
CHANCES = (0.5, 0.6, 0.7, 0.8, 0.9)


def timed(work: Callable[[], object], repeats: int = REPEATS) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return median(once() for _ in range(repeats))


def pass_seconds(sequence: lanec.Sequence, drafted: int) -> float:
    """A forward pass that checks a draft, and undoes all of it."""

    def work() -> None:
        check_drafts([sequence], [[1] * (1 + drafted)], [1 + drafted])
        reject(sequence)

    return timed(work)


def head_share(sequence: lanec.Sequence) -> float:
    """Of a draft step's time, the part from its last matmul on, which grows with the vocabulary."""
    backend = sequence.lane.backend
    assert isinstance(backend, CpuBackend)
    seconds = backend.time_launches("draft")
    sequence.draft(1, 20)
    launches = [launch for wave in backend.plan.steps["draft"].waves for launch in wave]
    head = max(number for number, launch in enumerate(launches) if launch.matrices)
    return float(seconds[head:].sum() / seconds.sum())


def trial(plain: lanec.Lane, drafting: lanec.Lane, share: float) -> Record:
    """Costs in the whole model, as multiples of a token's or a prompt's without the draft."""
    without, sequence, prompt = plain.sequence(), drafting.sequence(), np.arange(PROMPT)
    prefill, with_draft = (timed(partial(x.prefill, prompt), 1) for x in (without, sequence))
    token, *_ = passes = [pass_seconds(without, drafted) for drafted in range(LONGEST + 1)]
    upkeep = pass_seconds(sequence, 0) - token  # of the draft's cache, which the model pays once
    return {
        "prefill": 1 + (with_draft - prefill) / (PARTS * prefill),
        "step": timed(lambda: sequence.draft(1, 3)) / 3 * (1 + (PARTS - 1) * share) / (PARTS * token),
        "passes": [(PARTS * seconds + upkeep) / (PARTS * token) for seconds in passes],
    }


def speed_up(record: Record, chance: float) -> tuple[float, int]:
    """The best, and the length of the draft that gives it."""
    costs = enumerate(record["passes"])
    return max((sum(chance**k for k in range(n + 1)) / (cost + n * record["step"]), n) for n, cost in costs)


def drafts_table(results: Results) -> str:
    if not (record := results.get("drafts", {}).get("qwen3_5")):
        return "Not measured."
    best = [speed_up(record, chance) for chance in CHANCES]
    rows = [["Modelled speed-up", *(f"{x:.2f}×" for x, _ in best)], ["Tokens drafted", *(str(n) for _, n in best)]]
    passes = ", ".join(f"{cost:.2f}" for cost in record["passes"])
    note = (
        f"In {QUANT.upper()}, against one token without the draft: drafting a token costs {record['step']:.2f}, and a "
        f"pass that checks and rejects 0 to {LONGEST} costs {passes}. Prefill takes {record['prefill']:.2f}× as long."
    )
    return table(["Acceptance", *(f"{chance:.0%}" for chance in CHANCES)], rows, f"{note} {method([record])}")


def main() -> None:
    given = options(__doc__, trials=7).parse_args()
    settings = {"config": CONFIG, "quant": QUANT, "target": "cpu", "context": 2 * PROMPT, "threads": given.threads}
    plain, drafting = (lanec.compile(weights="random", draft=draft, **settings) for draft in (False, True))
    with drafting.sequence() as sequence:
        sequence.prefill(np.arange(PROMPT))
        share = head_share(sequence)
    _, *trials = [trial(plain, drafting, share) for _ in range(given.trials + 1)]
    record = {key: np.median([each[key] for each in trials], axis=0).tolist() for key in trials[0]}
    save_result("drafts", "qwen3_5", record | {"trials": given.trials}, given.threads)
    print(drafts_table(load_results()))


if __name__ == "__main__":
    main()
