"""Run-time branches on the emulator, or on a real GPU."""

from itertools import pairwise

import numpy as np
import pytest
from agreement import TOLERANCES, assert_agree, assert_rows_agree, lane_for, outcomes
from branch_programs import ROUTED, mixture_of_depths
from compiling import compile_text
from cuda_rig import EVERYTHING, emulated, needs_emulator
from random_branches import random_branches

from lanec.codegen.abi import CUDA_LAUNCH
from lanec.lanes.backends.cuda.branches import SELECT


def last_frame(lane):
    return list(lane.backend._workspace._frames.values())[-1]


def matmul_rows(lane):
    """The counts of rows that the last batch's matmuls found on the device."""
    ready = last_frame(lane)
    launches = [x for wave in ready.waves for x in wave if "matmul" in x.kernel.name]
    places = {int(np.frombuffer(x.params, CUDA_LAUNCH.dtype, 1)["count"][0]) - ready.work.address for x in launches}
    with lane.backend.device:
        return {int(lane.backend._memory.read(ready.work.part(at, 4)).view(np.int32)[0]) for at in places}


@needs_emulator
def test_a_graph_runs_a_branch_on_the_rows_that_take_it(tmp_path):
    program, wanted = mixture_of_depths()
    with emulated() as gpu:
        lane = lane_for(tmp_path, program, target="cuda")
        sequence, prompt = lane.sequence(), program.tokens[:38]
        np.testing.assert_allclose(sequence.prefill(prompt, all_logits=True), wanted[:38], atol=1e-4)
        assert matmul_rows(lane) == {sum(token in ROUTED for token in prompt)}
        for token, logits in zip(program.tokens[38:], wanted[38:], strict=True):
            gpu.launches = gpu.graph_launches = gpu.waits = 0
            np.testing.assert_allclose(sequence.decode(token), logits, atol=1e-4)
            assert (gpu.launches, gpu.graph_launches, gpu.waits) == (0, 1, 1)
            assert matmul_rows(lane) == {int(token in ROUTED)}


@needs_emulator
def test_no_kernel_starts_while_its_rows_are_being_listed(tmp_path):
    """A kernel reads its count of rows before it waits. The emulator overlaps no kernels, so this counts the edges."""
    text = "tensor w[32, 32]\nstep decode(token, pos) { return w @ sin(token * arange(32)) if token > 1 else 0 }"
    with emulated() as gpu:
        lane = compile_text(tmp_path, text, target="cuda")
        gpu.early_kernels = 0
        lane.sequence().decode(2)
        lone = [wave[0].kernel.name if len(wave) == 1 else "" for wave in last_frame(lane).waves if wave]
        pairs = [first for first, second in pairwise(lone) if first and second]
        assert SELECT in pairs and gpu.early_kernels == len(pairs) - 1


@pytest.mark.parametrize("seed", range(18) if EVERYTHING else (3,))
def test_random_programs(seed, tmp_path):
    program, cache = random_branches(seed), list(TOLERANCES)[seed % 3]
    with emulated(seed=seed):
        lane = lane_for(tmp_path, program, cache, target="cuda")
        results = outcomes(lane, program)
        assert_agree(results, outcomes(lane_for(tmp_path, program, cache, target="numpy"), program), TOLERANCES[cache])
        if program.tokens:
            assert_rows_agree(lane, program, results, TOLERANCES[cache])
