import shutil
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest

from lanec.base.errors import Error
from lanec.weights.checkpoint import open_checkpoint, overlay, read_config
from lanec.weights.gguf_file import KINDS
from lanec.weights.quantise import quantise
from lanec.weights.source import NATIVE

Type = gguf.GGMLQuantizationType
FIRST_PART = "llama-split-00001-of-00003"
EXACT = ["llama-f32", FIRST_PART, "yarn-bf16", "granitemoe-bf16", "gpt2-bf16", "mamba-bf16", "gemma-bf16"]
QUANTISED = ["llama-q8_0", "granitemoe-q8_0", "gpt2-q8_0"]
M = np.random.default_rng(0).normal(size=(4, 256)).astype(np.float32)


def open_pair(fixtures, name):
    return open_checkpoint(fixtures / f"{name}.gguf"), open_checkpoint(fixtures / name.split("-")[0])


def write(path, architecture, keys=None, tensors=None):
    """`tensors` holds arrays, or pairs of bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (keys or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", EXACT)
def test_tensors_are_the_original_checkpoints(fixtures, name):
    converted, original = open_pair(fixtures, name)
    assert converted.tensors.keys() == original.tensors.keys()
    for key, source in converted.tensors.items():
        expected = original.tensors[key].values()
        rounding = 2e-7 if key.endswith("A_log") else 0  # the file has -exp(A_log), in f32
        np.testing.assert_allclose(source.values(), expected, rtol=0, atol=rounding, strict=True, err_msg=key)
        np.testing.assert_array_equal(source.values(3, 21), source.values()[3:21], err_msg=key)
        assert source.notice is None
    assert converted.unused(converted.tensors.values()) == []


@pytest.mark.parametrize("name", QUANTISED)
def test_blocks_are_moved_whole(fixtures, name):
    converted, original = open_pair(fixtures, name)
    quantised = 0
    for key, source in converted.tensors.items():
        expected = original.tensors[key].values()
        if source.transposed:
            np.testing.assert_array_equal(source.values(5, 9), source.transposed.values().T[5:9])
            assert "converted to f32" in source.notice
            source, expected = source.transposed, np.ascontiguousarray(expected.T)
        if source.format == "q8_0":
            quantised += 1
            np.testing.assert_array_equal(source.blocks(1), gguf.quantize(expected, Type.Q8_0)[1:], err_msg=key)
        assert source.notice is None
    assert quantised >= 9


@pytest.mark.parametrize("name", EXACT)
def test_config_is_the_original_checkpoints(fixtures, name):
    converted, original = open_pair(fixtures, name)
    presented = dict(converted.config)
    rope = original.config.get("rope_parameters", {})
    expected = overlay(original.config, {"rope_theta": rope.get("rope_theta")})
    if rope.get("rope_type") == "yarn":
        expected["rope_scaling"] = {key: value for key, value in rope.items() if key != "rope_theta"}
        assert "rope_scaling" in presented
    if rope.get("rope_type") == "llama3":
        rotations = 64 * 500 ** (-np.arange(8) / 8) / (2 * np.pi)  # of each frequency, within the original context
        kept = np.clip((rotations - 1) / (4 - 1), 0, 1)
        np.testing.assert_allclose(presented.pop("rope_freq_factors"), 1 / (kept + (1 - kept) / 8), rtol=1e-6)
    if expected["model_type"] == "gpt2":
        expected["n_inner"] = 4 * expected["n_embd"]
    assert presented == {key: expected[key] for key in presented}
    assert presented.keys() >= {"model_type", "vocab_size", "tie_word_embeddings", "eos_token_id"}
    assert read_config(fixtures / f"{name}.gguf") == converted.config


@pytest.mark.parametrize(
    ("keys", "scaling"),
    [
        ({"scaling.type": "linear", "scaling.factor": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        ({"scale_linear": 4.0}, {"rope_type": "linear", "factor": 4.0}),
        ({"scaling.type": "none"}, {"rope_type": "default"}),
        ({}, None),
    ],
)
def test_rope_scaling_keys(tmp_path, keys, scaling):
    path = write(tmp_path / "a.gguf", "llama", {f"llama.rope.{key}": value for key, value in keys.items()})
    assert read_config(path).get("rope_scaling") == scaling


@pytest.mark.parametrize("name", ["llama-q8_0", "gemma-bf16"])
def test_the_header_is_read_as_the_gguf_package_reads_it(fixtures, name):
    reader = gguf.GGUFReader(fixtures / f"{name}.gguf")
    checkpoint = open_checkpoint(fixtures / f"{name}.gguf")
    fields = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    assert dict(checkpoint.metadata) == fields
    assert checkpoint.folder is None
    stored = {name for source in checkpoint.tensors.values() for name in source.stored}
    assert stored == {tensor.name for tensor in reader.tensors} - {"rope_freqs.weight"}


def test_the_table_of_types_is_the_gguf_packages():
    for number, kind in KINDS.items():
        if kind.name == "q2_0":  # which is newer than the package
            continue
        assert (kind.block, kind.size) == gguf.GGML_QUANT_SIZES[Type(number)]
        assert Type(number).name.lower() == kind.name.replace("float", "f").replace("int", "i")


def test_an_unmapped_architecture_keeps_its_names(tmp_path, bind):
    keys = {"new.block_count": 2, "new.attention.epsilon": 1e-5, "new.block_count.odd": 1, "sizes": [[1, 2], [3]]}
    write(tmp_path / "only.gguf", "new", keys, {"blk.0.attn_q.weight": (quantise(M, "q6_k"), Type.Q6_K)})
    checkpoint = open_checkpoint(tmp_path)
    config = checkpoint.config
    assert (config["model_type"], config["block_count"], config["new"]["attention"]) == ("new", 2, {"epsilon": 1e-5})
    assert checkpoint.metadata["sizes"] == [[1, 2], [3]]
    np.testing.assert_array_equal(bind(checkpoint, [4, 256], "blk.0.attn_q.weight").blocks(), quantise(M, "q6_k"))


def test_other_types_are_converted_or_refused(tmp_path, monkeypatch):
    monkeypatch.delitem(KINDS, Type.TQ2_0)  # as if only the gguf package knew it
    monkeypatch.delitem(NATIVE, "tq2_0")
    ternary = gguf.quantize(M, Type.TQ2_0)
    tensors = {"a": (ternary, Type.TQ2_0), "b": M.astype(np.float64), "c": (np.zeros((1, 292), np.uint8), Type.Q8_K)}
    a, b, c = open_checkpoint(write(tmp_path / "a.gguf", "new", tensors=tensors)).tensors.values()
    assert (a.format, a.notice) == ("q8_0", "tq2_0 tensors in a.gguf are converted to q8_0")
    np.testing.assert_allclose(a.values(1, 3), gguf.dequantize(ternary, Type.TQ2_0)[1:3], rtol=2**-11)
    np.testing.assert_array_equal(b.values(), M, strict=True)
    with pytest.raises(Error, match="`c` is stored as q8_k, which the gguf package cannot decode"):
        c.values()


def test_split_files(tmp_path, fixtures):
    parts = [shutil.copy(path, tmp_path) for path in sorted(fixtures.glob("llama-split-*"))]
    assert open_checkpoint(tmp_path).identity == open_checkpoint(parts[1]).identity
    shutil.copy(parts[0], tmp_path / "renamed.gguf")
    with pytest.raises(Error, match="one of 3 parts"):
        open_checkpoint(tmp_path / "renamed.gguf")
    shutil.move(parts[2], tmp_path / "elsewhere")
    with pytest.raises(Error, match=r"00003-of-00003\.gguf is missing"):
        open_checkpoint(parts[0])


def one_key(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<html>", "starts with b'<html>'"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "claims .* tensors"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1 << 60), "header claims over"),
        (one_key(struct.pack("<I", 99)), "unknown type 99"),
        (one_key(struct.pack("<IIQ", 9, 8, 1 << 40)), "items in an array"),
        (one_key(struct.pack("<IIQ", 9, 8, 1000)), "truncated"),
        (one_key(struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000), "arrays inside arrays"),
    ],
    ids=range(9),
)
def test_an_absurd_header(tmp_path, content, message):
    (tmp_path / "a.gguf").write_bytes(content)
    with pytest.raises(Error, match=message):
        open_checkpoint(tmp_path / "a.gguf")


def test_tensors_that_contradict_the_rules(tmp_path):
    heads = {"llama.attention.head_count": 3}
    with pytest.raises(Error, match="has 4 rows, which are not 3 heads"):
        open_checkpoint(write(tmp_path / "a.gguf", "llama", heads, {"blk.0.attn_q.weight": M}))
    with pytest.raises(Error, match=r"comes without `blk\.0\.ffn_up_exps\.weight`"):
        open_checkpoint(write(tmp_path / "b.gguf", "granitemoe", {}, {"blk.0.ffn_gate_exps.weight": M[None]}))


def test_opening_imports_nothing_slow(fixtures):
    code = (
        "import sys; from lanec.weights.checkpoint import open_checkpoint\n"
        "for path in sys.argv[1:]: open_checkpoint(path)\n"
        "print({'gguf', 'huggingface_hub', 'ml_dtypes', 'rich'} & set(sys.modules))"
    )
    paths = [fixtures / "llama-q8_0.gguf", fixtures / "llama"]
    assert subprocess.check_output([sys.executable, "-c", code, *paths], text=True) == "set()\n"


def test_an_nvfp4_scale_must_fit_its_matrices(tmp_path):
    tensors = {"w.weight": (np.zeros((3, 2, 36), np.uint8), Type.NVFP4), "w.scale": np.ones(2, np.float32)}
    with pytest.raises(Error, match=r"`w\.scale` is not one f32 for each matrix of `w\.weight`"):
        open_checkpoint(write(tmp_path / "a.gguf", "new", tensors=tensors))
