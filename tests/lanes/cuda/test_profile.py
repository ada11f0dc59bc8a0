"""`lanec profile` on the device. The stand-in driver's clock advances by the same time for each kernel."""

import numpy as np
import pytest
from compiling import compile_text
from cuda_rig import emulated, needs_emulator
from goldens import expected, golden_lane

from lanec.cli import main
from lanec.tools.profile import profile

KERNEL_SECONDS = 2**-10 / 1e3
TWO_LINES = """
tensor w[64, 64]
tensor total[64]
step decode(token, pos) {
  total := tanh(w @ (total + token))
  return w @ total
}
"""


@pytest.mark.filterwarnings("error::lanec.Notice")
def test_each_kernel_and_line_has_its_time():
    tokens, logits = expected("llama")
    with emulated() as gpu:
        lane = golden_lane("llama", "cuda")
        result = profile(lane, prefill=20, decode=2)
        for phase in (result["prefill"], result["decode"]):
            kernels = sum(row["seconds"] for row in phase["kernels"])
            assert 0 < kernels < phase["seconds"] and min(phase["waiting_seconds"], phase["python_seconds"]) > 0
            assert kernels + phase["waiting_seconds"] + phase["python_seconds"] == pytest.approx(phase["seconds"])
            assert sum(row["seconds"] for row in phase["lines"]) == pytest.approx(kernels)
            assert any("attention(" in row["source"] and row["seconds"] for row in phase["lines"])
        launched = gpu and gpu.graph_kernels
        np.testing.assert_allclose(lane.sequence().decode(tokens[0]), logits[0], atol=1e-4)  # the timers are still on
        assert not gpu or kernels == pytest.approx((gpu.graph_kernels - launched) * KERNEL_SECONDS)


@needs_emulator
def test_a_kernel_in_a_loop_over_time_counts_each_of_its_runs(tmp_path):
    def runs(tokens):
        lines = profile(lane, prefill=tokens, decode=0)["prefill"]["lines"]
        return np.array([row["seconds"] for row in sorted(lines, key=lambda row: row["line"])]) / KERNEL_SECONDS

    with emulated():
        lane = compile_text(tmp_path, TWO_LINES, target="cuda")
        two, three, four = map(runs, (2, 3, 4))
    assert (three - two).tolist() == pytest.approx(four - three) and three[0] - two[0] >= 1 and two[1] == four[1] > 0


def test_the_command_names_the_devices_limit(tmp_path, capsys):
    (tmp_path / "p.step").write_text(TWO_LINES)
    command = ["profile", str(tmp_path / "p.step"), "--weights", "random", "--prefill", "0", "--decode", "2"]
    with emulated():
        assert main([*command, "--target", "cuda"]) == 0
    out, err = capsys.readouterr()
    assert all(words in out for words in ("by its data sheet", "p.step:5", "Python")) and "totals" not in err
