"""The bundled programs give transformers' logits on the checkpoints that make_goldens.py wrote."""

import json
import re

import numpy as np
import pytest
from gguf import GGUFReader
from goldens import EVERYTHING, FOLDER, GGUFS, GOLDENS, QUICK, check_golden, expected, golden_config, golden_lane

import lanec
from lanec.lang.sources import BUNDLED, MODEL_TYPE, bundled_program

FIRSTS = {bundled_program(golden_config(case)["model_type"]): case for case in reversed(GOLDENS)}.values()
OTHER_KERNELS = ["falcon_alibi", "llama_dynamic", "mistral_window", "phi3_long"]  # than their types' first goldens use


def checks():
    """Each program's first golden runs on the CPU. Its others change options, and are interpreted."""
    for case in GOLDENS:
        usual = "cpu" if case in [*FIRSTS, *OTHER_KERNELS] else "numpy"
        for target in ("numpy", "cpu") if EVERYTHING else (usual,):
            yield pytest.param(case, target, marks=[] if case in QUICK else pytest.mark.slow)


@pytest.mark.parametrize(("case", "target"), list(checks()))
def test_a_checkpoint_matches_transformers(case, target):
    check_golden(case, target, same_bits=target == "cpu")


@pytest.mark.slow
@pytest.mark.parametrize("case", GGUFS)
def test_its_gguf_matches_transformers(case):
    """The CPU rounds what it multiplies by quantised weights, and DeepSeek-V4's converter writes only such experts."""
    target = "cpu" if case in QUICK or (EVERYTHING and case != "deepseek_v4") else "numpy"
    check_golden(case, target, gguf=True, same_bits=target == "cpu")


def test_a_qwen4_gguf_without_its_ratio_is_refused():
    with pytest.raises(lanec.Error, match=r"`indexer_compress_ratio` is 0.*`compress_ratios`"):
        golden_lane("qwen4_exp", "numpy", gguf=True, config={})


def test_every_model_type_has_a_golden():
    """Encoders have goldens of another kind, and Whisper's is with the tests of speech."""
    texts = [path.read_text() for path in BUNDLED.glob("*.step")]
    served = {kind for text in texts for kind in MODEL_TYPE.findall(text)} - {"whisper"}
    others = {
        json.loads(path.read_text())["model_type"] for path in FOLDER.parent.glob("encoder_goldens/*/config.json")
    }
    assert {golden_config(case)["model_type"] for case in GOLDENS} | others == served


def test_every_gguf_architecture_has_a_golden():
    rules = json.loads((BUNDLED / "gguf.json").read_text())["architectures"]
    stored = {GGUFReader(path).fields["general.architecture"].contents() for path in FOLDER.parent.glob("*/*.gguf")}
    assert set(rules) - stored == {"gemma"}  # whose program is not bundled


def test_the_goldens_stay_small():
    assert max(path.stat().st_size for path in FOLDER.rglob("*.*")) < 128 << 10


def test_the_manuals_table_names_each_models_program():
    page = (BUNDLED.parent / "docs" / "models.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\|[^|]*\| (`.*`) \| `(\w+\.step)` \|", page, re.MULTILINE)
    assert rows
    for kinds, file in rows:
        assert re.findall(r"`(\w+)`", kinds) == MODEL_TYPE.findall((BUNDLED / file).read_text())


def test_decode_step_is_a_llama():
    check_golden("llama", "numpy", program="decode")


@pytest.mark.parametrize("case", ["llama", "llama_yarn", "llama_dynamic"])
def test_authored_prefill_in_chunks(case):
    tokens, logits = expected(case)
    sequence = golden_lane(case, "numpy", program="prefill").sequence()
    for start, end in [(0, 1), (1, 18), (18, 40)]:
        np.testing.assert_allclose(sequence.prefill(tokens[start:end]), logits[end - 1], rtol=0, atol=1e-4)


def test_llama3_scaling_given_as_divisors():
    turns = 32 * 100.0 ** (-np.arange(8) / 8) / (2 * np.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    divisors = (1 / (kept + (1 - kept) / 8)).tolist()
    check_golden("llama_llama3", "numpy", config={"rope_scaling": None, "rope_freq_factors": divisors})


def test_a_program_built_on_the_names_of_decode_step(tmp_path):
    program = tmp_path / "mine.step"
    program.write_text("""
        use "decode.step"
        step decode(token, pos) {
          x = block("model.layers.0", embed[token], pos)
          h = rms("model.layers.1.input_layernorm", x, eps)
          x = x + self_attention("model.layers.1.self_attn", h, pos, H, KV, Dh, rope_freqs(Dh), none)
          h = rms("model.layers.1.post_attention_layernorm", x, eps)
          x = x + gated_mlp("model.layers.1.mlp", h, config.intermediate_size)
          assert [V, D] == head.shape and freqs.shape == [Dh // 2]
          return head @ rms("model.norm", x, eps)
        }
    """)
    check_golden("llama", "numpy", program=program)
