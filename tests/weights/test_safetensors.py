import json
import os
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save_file

from lanec.base.errors import Error
from lanec.weights.checkpoint import open_checkpoint

A = np.arange(24, dtype=np.float32).reshape(4, 2, 3)


def write_header(path, header, data=b""):
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def write_index(folder, places):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def test_bytes_are_those_that_the_safetensors_package_reads(fixtures):
    path = fixtures / "granitemoe" / "model.safetensors"
    expected = dict(deserialize(path.read_bytes()))
    checkpoint = open_checkpoint(path)
    assert checkpoint.config["model_type"] == "granitemoe"
    assert checkpoint.folder == path.parent
    assert checkpoint.tensors.keys() == expected.keys()
    for name, source in checkpoint.tensors.items():
        assert (list(source.shape), source.format.upper()) == (expected[name]["shape"], expected[name]["dtype"])
        assert source.blocks().tobytes() == bytes(expected[name]["data"])


@pytest.mark.parametrize(
    ("dtype", "format", "converted"),
    [
        (np.float32, "f32", False),
        (np.float16, "f16", False),
        (ml_dtypes.bfloat16, "bf16", False),
        (np.int32, "i32", False),
        (np.float64, "f32", True),
        (ml_dtypes.float8_e4m3fn, "f32", True),
        (ml_dtypes.float8_e5m2, "f32", True),
        (np.int64, "i32", True),
        (np.uint8, "i32", True),
        (np.bool_, "i32", True),
    ],
)
def test_each_type_in_files_and_arrays(tmp_path, dtype, format, converted):
    arrays = {"cube": A, "vector": A[1, 1], "scalar": np.array(3.0), "empty": A[:0]}
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    save_file(arrays, tmp_path / "w.safetensors")
    stored = open_checkpoint(tmp_path).tensors
    assert (stored["cube"].notice is not None) == converted
    for tensors in (stored, open_checkpoint(arrays).tensors):
        for name, source in tensors.items():
            expected = arrays[name].astype(np.int32 if format == "i32" else np.float32)
            assert source.format == format
            np.testing.assert_array_equal(source.values(), expected, strict=True)
            if expected.ndim:
                np.testing.assert_array_equal(source.values(1, 3), expected[1:3], strict=True)
        assert tensors["cube"].blocks(1, 4).shape == (3, 2, 6 if "16" in format else 12)


def test_an_integer_past_32_bits_is_refused():
    with pytest.raises(Error, match="does not fit in 32 bits"):
        open_checkpoint({"a": np.array([1 << 40])}).tensors["a"].values()


def test_the_index_decides_over_stray_files(tmp_path):
    save_file({"a": A, "b": A * 0}, tmp_path / "one.safetensors")
    save_file({"b": A + 1}, tmp_path / "two.safetensors")
    save_file({"a": A * 0, "c": A}, tmp_path / "model.safetensors")
    write_index(tmp_path, {"a": "one.safetensors", "b": "two.safetensors"})
    tensors = open_checkpoint(tmp_path).tensors
    assert {name: source.values().sum() for name, source in tensors.items()} == {"a": 276, "b": 300}


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ({"a": "../one.safetensors"}, "points outside its folder"),
        ({"a": "/one.safetensors"}, "points outside its folder"),
        ({"a": "..\\one.safetensors"}, "points outside its folder"),
        ({"a": "two.safetensors"}, "two.safetensors is missing"),
        ({"a": "\0"}, "is missing"),
        ({"b": "one.safetensors"}, "has no tensor `b`"),
        ({"a": 3}, "no `weight_map`"),
    ],
)
def test_a_bad_index(tmp_path, places, message):
    save_file({"a": A}, tmp_path / "one.safetensors")
    write_index(tmp_path, places)
    with pytest.raises(Error, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no .safetensors or .gguf file"),
        ({"pytorch_model.bin": b"\x80\x02"}, "pytorch_model.bin is a pickle.*\n.*save_pretrained"),
        ({"model.safetensors": b"version https://git-lfs.github.com/spec/v1\n"}, "LFS pointer.*\n.*git lfs pull"),
        ({"model.safetensors": b""}, "truncated"),
        ({"model.safetensors": b"<!DOCTYPE html><html>"}, "starts with b'<!DOCTYPE"),
        ({"model.safetensors": b"\xff" * 8 + b"{}"}, "neither a safetensors nor a GGUF"),
        ({"model-00001-of-00002.safetensors": b"", "model-00002-of-00002.safetensors": b""}, "shards, but no"),
        ({"a.gguf": b"", "b.gguf": b""}, "several sets of weights: a.gguf, b.gguf"),
    ],
)
def test_a_folder_without_usable_weights(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=message):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"shape": [3]}, "does not fit"),
        ({"shape": [-2]}, "lacks a valid"),
        ({"shape": [2.0]}, "lacks a valid"),
        ({"shape": [1 << 62, 0]}, "absurd shape"),
        ({"shape": [1] * 99 + [2]}, "absurd shape"),
        ({"dtype": "C64"}, "has the type C64"),
        ({"data_offsets": [4, 12]}, "does not start where"),
        ({"shape": [4], "data_offsets": [0, 16]}, "truncated"),
        ({"shape": [1], "data_offsets": [0, 4]}, "4 bytes follow"),
    ],
)
def test_an_absurd_header(tmp_path, entry, message):
    header = {"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry}
    with pytest.raises(Error, match=message):
        open_checkpoint(write_header(tmp_path / "w.safetensors", header, bytes(8)))


def test_weights_that_are_not_there(tmp_path):
    save_file({"a": A}, tmp_path / "model.safetensors")
    os.mkfifo(tmp_path / "pipe")
    for weights, message in [
        (str(tmp_path / "modle.safetensors"), "did you mean `model.safetensors`"),
        (tmp_path / "pipe", "not a regular file"),
        (tmp_path / ("long" * 100), "there is no file or folder"),
        ("", "cannot be an empty string"),
        (None, "cannot be NoneType"),
        ({"a": "text"}, "not real numbers"),
        ({"a": [[1], [2, 3]]}, "not an array"),
    ]:
        with pytest.raises(Error, match=message):
            open_checkpoint(weights)


def test_a_change_to_the_file_is_noticed(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"a": A}, path)
    (tmp_path / "link.safetensors").symlink_to(path)
    before = open_checkpoint(path)
    assert open_checkpoint(tmp_path).identity == open_checkpoint(tmp_path / "link.safetensors").identity
    save_file({"a": A + 1}, path)
    os.utime(path, ns=(1, 1))
    after = open_checkpoint(path)
    assert after.identity != before.identity
    with pytest.raises(Error, match="has changed since it was opened"):
        before.tensors["a"].values()
    os.truncate(path, 100)
    with pytest.raises(Error, match="has changed since it was opened"):
        after.tensors["a"].values()


def test_a_range_is_read_alone_and_not_kept(tmp_path):
    save_file({"a": np.ones((2048, 1024), np.float32)}, tmp_path / "model.safetensors")
    tracemalloc.start()
    try:
        source = open_checkpoint(tmp_path).tensors["a"]
        total = sum(source.values(start, start + 64).sum() for start in range(0, 2048, 64))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 2048 * 1024
    assert peak < 1 << 20


def test_an_empty_tensor_of_many_rows_is_walked_at_once(tmp_path):
    header = {"a": {"dtype": "F32", "shape": [1 << 47, 0], "data_offsets": [0, 0]}}
    source = open_checkpoint(write_header(tmp_path / "w.safetensors", header)).tensors["a"]
    assert next(source.chunks()) == (0, 1 << 47)
