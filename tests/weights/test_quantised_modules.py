"""Checkpoints that other tools have quantised. make_quantised_fixtures.py has those tools pack and unpack modules."""

import json
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from coded_arrays import compressed_module, gptq_module, words
from compiling import compile_text
from goldens import EVERYTHING, golden_config
from safetensors.numpy import save_file

import lanec
from lanec.base.errors import Error
from lanec.ir.formats import FORMATS
from lanec.lanes.loading import load_model
from lanec.weights.checkpoint import open_checkpoint
from lanec.weights.coded import by_groups
from lanec.weights.quantisation_config import quantisation_of
from lanec.weights.safetensors_file import KINDS
from lanec.weights.source import ELEMENTS, numpy_type

with np.load(Path(__file__).with_name("fixtures") / "quantised.npz") as arrays:
    FIXTURES = dict(arrays)
LISTING = json.loads(str(FIXTURES["listing"]))
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}


def module(case):
    """The config, and the tensors of a module `m`."""
    tensors = {
        f"m.{name}": FIXTURES[f"{case}/{name}"].view(numpy_type(dtype)).reshape(shape)
        for name, (dtype, shape) in LISTING[case]["tensors"].items()
    }
    return {"quantization_config": LISTING[case]["config"]}, tensors


def write(folder, config, tensors):
    """The safetensors package cannot write 8-bit floats from NumPy."""
    types = {ELEMENTS.get(kind.name, kind.name): name for name, kind in KINDS.items() if name != "BOOL"}
    header, data = {}, b""
    for name, x in tensors.items():
        header[name] = {
            "dtype": types[x.dtype.name],
            "shape": x.shape,
            "data_offsets": [len(data), len(data) + x.nbytes],
        }
        data += x.tobytes()
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("case", LISTING)
def test_values_are_those_of_the_tool_that_made_them(case, bind, tmp_path):
    checkpoint, expected = open_checkpoint(write(tmp_path, *module(case))), FIXTURES[case]
    source = bind(checkpoint, expected.shape, "m.weight")
    assert (source.transposed or source).format == case.split()[-1] and checkpoint.unused([source]) == []
    values = source.values()
    if LISTING[case]["computed in"] == "torch.bfloat16" and "nvfp4" in case:
        np.testing.assert_array_equal(values.astype(ml_dtypes.bfloat16).astype(np.float32), expected)
    else:  # NVFP4's three factors are multiplied in another order
        np.testing.assert_allclose(values, expected, 2.4e-7 * ("nvfp4" in case), 0)
    np.testing.assert_array_equal(source.values(1, 3), values[1:3])
    np.testing.assert_array_equal(source.values(len(values) - 1), values[-1:])


def test_act_order_is_kept_in_four_bits(bind):
    config, tensors = module("gptq in act-order f32")
    source, order = by_groups(bind(open_checkpoint(tensors), [32, 128], "m.weight", config=config))
    assert source.format == "uint4_g32_f16"
    np.testing.assert_array_equal(source.values(), FIXTURES["gptq in act-order f32"][:, order])


@pytest.mark.parametrize("key", [None, "format", "checkpoint_format"])
def test_zero_points_of_both_gptq_formats(key, bind):
    """GPTQModel makes the first format by subtracting from whole words, so a zero point of 0 borrows from the next."""
    zeros = np.array([[0, 5, 0, 0, 15, 1, 8, 0]])
    stored = words(zeros, 4) if key else words(zeros, 4) - np.int32(0x11111111)
    tensors = {"m.qweight": np.zeros((4, 8), np.int32), "m.qzeros": stored, "m.scales": np.ones((1, 8), np.float16)}
    config = {"quantization_config": GPTQ | ({key: "gptq_v2"} if key else {})}
    values = bind(open_checkpoint(tensors), [8, 32], "m.weight", config=config).values()
    np.testing.assert_array_equal(values, np.broadcast_to(-zeros.T, (8, 32)))


@pytest.mark.parametrize(
    ("case", "file", "settings"),
    [
        ("modelopt scaled_nvfp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "group_size": 16}}),
        ("gptq uint4_g32_f16", "quantize_config.json", {"bits": 4, "group_size": 32, "damp_percent": 0.01}),
        ("awq uint4_g64_f16", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}),
    ],
)
def test_settings_in_a_file_of_their_own(case, file, settings, bind, tmp_path):
    (tmp_path / file).write_text(json.dumps(settings))
    source = bind(open_checkpoint(write(tmp_path, {}, module(case)[1])), [32, 128], "m.weight")
    np.testing.assert_allclose(source.values(), FIXTURES[case], 2.4e-7)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "has the `quant_method` bitsandbytes"),
        ({"bits": 4, "group_size": 64}, "names no `quant_method`"),
        ("fp8", "names no `quant_method`"),
        (GPTQ | {"bits": 3}, r"`quantization_config\.bits` is 3, .* it reads 4, 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"format": "gptq", "checkpoint_format": "gptq_v2"}, "two values"),
        (GPTQ | {"dynamic": {"+:.*down.*": {"bits": 2}}}, r"dynamic\..*down.*\.bits` is 2"),
        (GPTQ | {"group_size": "many"}, "group_size"),
        ({"quant_method": "awq", "version": "gemv"}, "version"),
        ({"quant_method": "awq", "backend": "llm-awq"}, "backend"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "fp8", "weight_scale_semantics": "inverse"}, "weight_scale_semantics"),
        ({"quant_method": "modelopt", "quantization": {"quant_algo": "NVFP4_AWQ"}}, "quant_algo"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": 1}}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ({"quant_method": "compressed-tensors", "config_groups": {"g": {"weights": {"type": "codebook"}}}}, "type"),
    ],
)
def test_what_is_not_honoured_is_refused_by_name(settings, message):
    for config in ({"quantization_config": settings}, {"text_config": {"quantization_config": settings}}):
        with pytest.raises(Error, match=message):
            quantisation_of(config)


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        ("transformers by block fp8_g64_f32", "weight_scale_inv", None, "it has no scale"),
        ("transformers by block fp8_g64_f32", "weight_scale_inv", lambda x: np.ones((4, 2), "f4"), "does not explain"),
        ("transformers by block fp8_g64_f32", "weight_scale_inv", lambda x: x * np.nan, "not a number"),
        ("transformers by block fp8_g64_f32", "weight", lambda x: np.full_like(x, np.nan), "not a number"),
        ("gptq uint4_g32_f16", "g_idx", lambda x: x + 1, "`m.g_idx` is int32"),
        ("gptq uint4_g32_f16", "qzeros", lambda x: x[:, :3], "does not explain"),
        ("gptq uint4_g32_f16", "qzeros", None, "has not the tensors"),
        ("awq uint4_g64_f16", "scales", lambda x: x[:1], "does not explain"),
        ("compressed uint4_g64_f32", "weight_shape", lambda x: x * 3, "`m.weight_shape` is"),
        ("compressed uint4_g64_f32", "weight_zero_point", None, "zero point"),
        ("compressed scaled_nvfp4", "weight_global_scale", lambda x: x * 0, "weight_global_scale"),
        ("compressed scaled_nvfp4", "weight_global_scale", None, "overall scale"),
        ("modelopt scaled_nvfp4", "pre_quant_scale", lambda x: np.ones(128), "does not read `m.pre_quant_scale`"),
    ],
)
def test_a_module_that_does_not_add_up_is_refused(case, name, change, message, bind):
    config, tensors = module(case)
    old = tensors.pop(f"m.{name}", None)
    tensors |= {f"m.{name}": change(old)} if change else {}
    with pytest.raises(Error, match=message):
        bind(open_checkpoint(tensors), [32, 128], "m.weight", config=config).values()


def test_any_damage_to_a_module_gives_values_or_an_error(bind):
    random, cases, outcomes = np.random.default_rng(0), list(LISTING), set()
    changes = [np.ravel, np.transpose, np.atleast_3d, lambda x: x[..., :0], lambda x: x[..., 1:], lambda x: x[:1]]
    changes += [lambda x: x[None], lambda x: np.array(x.flat[0]), lambda x: np.concatenate([x, x], -1)]
    changes += [
        partial(np.ones_like, dtype=kind) for kind in ("i1", "u1", "i4", "i8", "f2", "f8", ml_dtypes.float8_e5m2)
    ]
    for case in random.choice(cases, 20000 if EVERYTHING else 300):
        config, tensors = module(case)
        name = random.choice(list(tensors))
        tensors[name] = changes[random.integers(len(changes))](np.atleast_1d(tensors[name]))
        try:
            outcomes.add(bind(open_checkpoint(tensors), FIXTURES[case].shape, "m.weight", config=config).values().ndim)
        except Error:
            outcomes.add("refused")
    assert {2, "refused"} <= outcomes


def test_a_program_that_reads_the_scales_gets_the_codes(declare):
    config, tensors = module("transformers by block fp8_g64_f32")
    declared = [declare([32, 128], "m.weight"), declare([2, 2], "m.weight_scale_inv")]
    codes, _ = open_checkpoint(tensors).bind(declared, config).values()
    np.testing.assert_array_equal(codes.values(), tensors["m.weight"].astype(np.float32))


def test_a_block_adds_at_most_a_byte_to_what_is_stored():
    for format in ("uint4_g128_f16", "uint4_g32_bf16", "uint8_g64_f32", "fp8_g128_f32"):
        stored = sum(x.nbytes for name, x in compressed_module(format, 8, 256)[1].items() if name != "w_shape")
        assert 0 <= FORMATS[format].nbytes(8 * 256) - stored <= 8 * 256 / FORMATS[format].block / 2


def floats_of(config):
    """Random weights for a bundled program, by their names in a checkpoint."""
    sources = load_model(weights="random", config=config, target="numpy").sources
    return {x.sources[0]: source.values() for x, source in sources.items()}


def assert_same_model(config, settings, quantised, plain, formats, target, folder):
    save_file({name: np.ascontiguousarray(x) for name, x in quantised.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    lane = lanec.compile(weights=folder, target=target, cache="f32", threads=1)  # any notice is an error
    assert lane.model.matrix_formats == formats
    expected = lanec.compile(weights=plain, config=config, target="numpy").sequence().prefill(range(9), all_logits=True)
    got = lane.sequence().prefill(range(9), all_logits=True)
    np.testing.assert_allclose(got, expected, 0, (1e-5 if target == "numpy" else 0.03) * np.abs(expected).max())
    return lane


TARGETS = ["numpy", pytest.param("cpu", marks=pytest.mark.slow)]


@pytest.mark.filterwarnings("error::lanec.Notice")
@pytest.mark.parametrize("target", TARGETS)
def test_a_mixture_of_experts_in_act_order(target, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 1}
    config, random = golden_config("qwen3_moe") | sizes | {"num_experts_per_tok": 5}, np.random.default_rng(0)
    plain = {name: x for name, x in floats_of(config).items() if "proj" not in name}
    quantised, layer = dict(plain), "model.layers.0"
    shared = {f"{layer}.self_attn": {"q_proj": 64, "k_proj": 32, "v_proj": 32}}
    for number in range(5):
        shared[f"{layer}.mlp.experts.{number}"] = {"gate_proj": 64, "up_proj": 64}
    for place, modules in shared.items():
        for names in (modules, {"o_proj" if "attn" in place else "down_proj": 64}):
            groups = np.arange(64, dtype=np.int32) // 32
            groups = groups if place.endswith("experts.3") else random.permutation(groups)  # one saw no calibration
            for name, outputs in names.items():
                tensors, plain[f"{place}.{name}.weight"] = gptq_module(f"{place}.{name}", outputs, groups, random)
                quantised |= tensors | {f"{place}.{name}.bias": np.zeros(outputs, np.float16)}
    assert_same_model(config, GPTQ | {"desc_act": True}, quantised, plain, {"f32", "uint4_g32_f16"}, target, tmp_path)


@pytest.mark.filterwarnings("error::lanec.Notice")
@pytest.mark.parametrize("target", TARGETS)
def test_gpt_oss_as_it_is_released(target, tmp_path, bind):
    config, random = (
        golden_config("gpt_oss") | {"intermediate_size": 64, "num_hidden_layers": 1},
        np.random.default_rng(0),
    )
    config["num_experts_per_tok"], settings = 4, {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    plain = floats_of(config)
    quantised = dict(plain)
    for name in [name for name in plain if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = quantised.pop(name).shape
        quantised[f"{name}_blocks"] = random.integers(256, size=(experts, outputs, inputs // 32, 16), dtype=np.uint8)
        quantised[f"{name}_scales"] = random.integers(121, 124, (experts, outputs, inputs // 32), dtype=np.uint8)
        source = bind(open_checkpoint(quantised), plain[name].shape, name, config={"quantization_config": settings})
        plain[name] = source.values()
    lane = assert_same_model(config, settings, quantised, plain, {"f32", "mxfp4"}, target, tmp_path)
    assert target == "numpy" or "mxfp4" in {matrix.format for matrix in lane.backend.build.matrices}


def test_act_order_under_any_use(tmp_path):
    random = np.random.default_rng(0)
    tensors, values = gptq_module("m", 8, random.permutation(np.arange(64, dtype=np.int32) // 32), random)
    program = 'tensor w[8, 64] from "m.weight"\nstep run(x[T, 3, 64]: f32) { return matvec(w, x), w[2] * x[0, 0] }'
    lane = compile_text(tmp_path, program, tensors, config={"quantization_config": GPTQ}, target="numpy")
    x = np.float32(random.normal(size=(2, 3, 64)))
    product, scaled = lane.sequence().call("run", x)
    np.testing.assert_allclose(product, x @ values.T, 0, 1e-5)
    np.testing.assert_array_equal(scaled, values[2] * x[0, 0])
