"""The engine, saving and adapters through the CUDA back end. Without a GPU, its kernels run in the emulator."""

from pathlib import Path

import numpy as np
from cuda_rig import emulated
from goldens import expected, golden_lane
from small_lanes import alone, run_all, small_lane, tokens

LANES = Path(__file__).parents[1]


def test_a_hybrid_restores_batches_reuses_speculates_and_is_preempted(tmp_path):
    ids, logits = expected("jamba")
    with emulated():
        lane = golden_lane("jamba", "cuda")
        with lane.restore(LANES / "saved" / "version-1.safetensors") as sequence:
            np.testing.assert_allclose(sequence.decode(ids[30]), logits[30], atol=1e-4)
            sequence.save(tmp_path / "s")
        back = small_lane("hybrid").restore(tmp_path / "s")
        np.testing.assert_allclose(back.decode(ids[31]), logits[31], atol=1e-4)

        jobs = [(tokens(24) + tokens(2, n), 9, {}) for n in range(3)]
        plain = [alone(small_lane("hybrid"), prompt, count) for prompt, count, _ in jobs]
        requests, stats = run_all(lane, jobs, max_batch=2, speculate=small_lane("attention"))
        assert [request.tokens for request in requests] == plain
        assert stats["prefix_hits"] > 0 and stats["guessed_tokens"] > stats["accepted_tokens"]
        layout = lane.backend.plan.state
        lane.budget.limit = 2 * layout.dense_bytes + 3 * layout.page_bytes
        lane.backend.charge_to(lane.budget)
        requests, stats = run_all(lane, jobs[:2])
        assert [request.tokens for request in requests] == plain[:2]
        assert stats["preemptions"] > 0


def test_an_adapter_and_a_rollback():
    logits = np.load(LANES / "peft" / "logits.npy")
    with emulated(), golden_lane("llama_untied_biases", "cuda", lora_rank=4).sequence() as sequence:
        sequence.adapt(LANES / "peft")
        np.testing.assert_allclose(sequence.prefill(range(9), all_logits=True), logits[:9], atol=1e-4)
        sequence.rollback(5)
        np.testing.assert_allclose(sequence.decode(5), logits[5], atol=1e-4)
