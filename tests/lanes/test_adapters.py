"""LoRA branches, held against the interpreter on weights into which the adapter has been merged."""

import json
from pathlib import Path

import numpy as np
import pytest
from goldens import FOLDER, golden_config
from safetensors.numpy import save_file
from small_lanes import alone, drain, small_lane, tokens

import lanec
from lanec.weights.checkpoint import open_checkpoint

RANK = 4


def weights_of(case):
    return {name: np.array(source.values()) for name, source in open_checkpoint(FOLDER / case).tensors.items()}


def write_adapter(folder, factors, **config):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 6} | config))
    save_file({f"base_model.model.{name}": x for name, x in factors.items()}, folder / "adapter_model.safetensors")
    return folder


def adapted(case, folder, scales, rank=3, seed=0, **config):
    """An adapter for the modules with these endings, and a lane that has it merged."""
    weights, factors, random = weights_of(case), {}, np.random.default_rng(seed)
    for name, matrix in weights.items():
        module = name.removesuffix(".weight")
        for scale in (scale for ending, scale in scales.items() if module.endswith(ending) and module != name):
            matrix = matrix.T if config.get("fan_in_fan_out") else matrix
            up, down = (
                random.normal(0, 0.1, size).astype("f") for size in ((len(matrix), rank), (rank, len(matrix.T)))
            )
            factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            matrix += scale * up @ down
    merged = lanec.compile(weights=weights, config=golden_config(case), target="numpy", context=48, cache="f32")
    return write_adapter(folder, factors, r=rank, **config), merged


@pytest.mark.parametrize(
    ("case", "target", "scales", "config"),
    [
        ("llama", "cpu", {"_proj": 2}, {}),
        ("llama", "numpy", {"q_proj": 2, "v_proj": 5}, {"alpha_pattern": {"v_proj": 15, "proj": 1}}),
        ("llama_untied_biases", "numpy", {"lm_head": 6 / 3**0.5}, {"use_rslora": True}),
        ("gpt2", "numpy", {"c_attn": 2, "c_proj": 2}, {"fan_in_fan_out": True}),
        ("jamba", "cpu", {"in_proj": 2, "x_proj": 2, "out_proj": 2, "k_proj": 2}, {}),
    ],
)
def test_a_branch_gives_the_logits_of_merged_weights(case, target, scales, config, tmp_path):
    folder, merged = adapted(case, tmp_path, scales, **config)
    lane, ids = small_lane(case, target, lora_rank=RANK, context=48), tokens(20)
    sequence = lane.sequence()
    sequence.adapt(folder)
    ours, plain = sequence.prefill(ids, all_logits=True), lane.sequence().prefill(ids, all_logits=True)
    np.testing.assert_allclose(ours, merged.sequence().prefill(ids, all_logits=True), atol=1e-4)
    np.testing.assert_allclose(plain, small_lane(case, "numpy", context=48).sequence().prefill(ids, True), atol=1e-4)
    assert np.abs(ours - plain).max() > 0.05
    sequence.save(tmp_path / "s")
    restored = lane.restore(tmp_path / "s")
    restored.rollback(10)
    np.testing.assert_array_equal(restored.decode(ids[10]), ours[10])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "target", "endings"),
    [
        ("llama", "numpy", ["_proj"]),
        ("gpt2", "numpy", ["c_attn", "c_proj"]),
        ("falcon_grouped", "numpy", ["query_key_value"]),
        ("qwen3_next", "cpu", ["in_proj_qkvz", "in_proj_ba", "out_proj"]),
        ("qwen3_5", "cpu", ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"]),
        ("qwen3_5_joined", "numpy", ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"]),
    ],
)
def test_an_adapter_for_the_original_fits_the_matrices_that_a_gguf_has_rearranged(case, target, endings, tmp_path):
    folder, merged = adapted(case, tmp_path, dict.fromkeys(endings, 2), fan_in_fan_out=case == "gpt2")
    lane = lanec.compile(weights=FOLDER / f"{case}.gguf", target=target, lora_rank=RANK, context=48, cache="f32")
    sequence, ids = lane.sequence(), tokens(8)
    sequence.adapt(folder)
    np.testing.assert_allclose(sequence.prefill(ids, True), merged.sequence().prefill(ids, True), atol=1e-4)


def test_an_adapter_that_peft_wrote_gives_the_logits_of_peft():
    folder = Path(__file__).with_name("peft")
    sequence = small_lane("llama_untied_biases", "numpy", lora_rank=RANK, context=48).sequence()
    sequence.adapt(folder)
    np.testing.assert_allclose(sequence.prefill(range(20), True), np.load(folder / "logits.npy"), atol=1e-4)


def test_requests_in_one_pass_have_their_own_adapters_and_prefixes(tmp_path):
    lane, prompt = small_lane("llama", "cpu", lora_rank=RANK, context=48), tokens(20)
    pairs = [adapted("llama", tmp_path / str(seed), {"_proj": 20}, seed=seed, lora_alpha=60) for seed in range(2)]
    pairs.append((None, small_lane("attention")))
    expected = [alone(merged, prompt, 8) for _, merged in pairs]
    assert len(set(map(tuple, expected))) == 3
    with lanec.Engine(lane) as engine:
        for cached in (0, 16):
            requests = [engine.submit(prompt, 8, adapter=folder, ignore_end=True) for folder, _ in pairs]
            drain(engine)
            assert [request.tokens for request in requests] == expected
            assert [request.cached_tokens for request in requests] == [cached] * 3


def test_an_adapter_that_does_not_fit_is_refused_by_name(tmp_path):
    lane, module = small_lane("llama", "numpy", lora_rank=RANK, context=48), "model.layers.0.self_attn.q_proj"
    rows, columns = weights_of("llama")[f"{module}.weight"].shape

    def factors(module=module, rank=2, rows=rows):
        shapes = {f"{module}.lora_A.weight": (rank, columns), f"{module}.lora_B.weight": (rows, rank)}
        return {name: np.ones(shape, "f") for name, shape in shapes.items()}

    cases = [
        (factors(rank=5), {}, "has rank 5, and the lane was compiled for 4"),
        (factors(rows=3), {}, "but its matrix is"),
        (factors(module=module + "x"), {}, f"(?s)no branch for it.*did you mean `{module}`"),
        (dict([*factors().items()][:1]), {}, "without its other factor"),
        (factors() | {"lm_head.weight": np.ones((2, 2), "f")}, {}, r"lm_head\.weight`, which is not a LoRA factor"),
        (factors(), {"use_dora": True}, "use_dora"),
        (factors(), {"init_lora_weights": "pissa_niter_4"}, "changed base weights"),
        (factors(), {"arrow_config": {"top_k": 2}}, "arrow_config"),
        (factors(), {"peft_type": "IA3"}, "IA3"),
        (factors(), {"alpha_pattern": {"(": 1}}, "alpha_pattern"),
        (factors(), {"alpha_pattern": {"(.*)*x": 1}}, "too involved"),
        (factors(), {"lora_alpha": 10**400}, "lora_alpha"),
        (factors(), {"lora_alpha": float("nan")}, "nan is out of range"),
    ]
    for number, (tensors, config, message) in enumerate(cases):
        with pytest.raises(lanec.Error, match=message):
            lane.adapter(write_adapter(tmp_path / str(number), tensors, **config))
    with pytest.raises(lanec.Error, match=r"there is no .*adapter_config\.json"):
        lane.adapter(tmp_path)
    with pytest.raises(lanec.Error, match="lora_rank"):
        lanec.Engine(small_lane("attention")).submit([1], adapter=tmp_path / "0")
