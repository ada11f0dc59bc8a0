"""However a checkpoint is stored or saved, the whole model gives transformers' logits."""

import json
import shutil
import warnings

import gguf
import numpy as np
import pytest
from goldens import FOLDER, expected, golden_config
from raw_blocks import values_of, write_gguf
from safetensors.numpy import save_file

import lanec
from lanec.weights.checkpoint import open_checkpoint
from lanec.weights.quantise import quantise

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
TOKENS = 4


def weights_of(case):
    return {name: np.array(source.values()) for name, source in open_checkpoint(FOLDER / case).tensors.items()}


def stored(folder, case, tensors):
    shutil.copyfile(FOLDER / case / "config.json", folder / "config.json")
    save_file(tensors, folder / "model.safetensors")
    return folder


def logits(case, weights, **options):
    lane = lanec.compile(weights=weights, **{"target": "numpy", "context": 8, "cache": "f32"} | options)
    return lane.sequence().prefill(expected(case)[0][:TOKENS], all_logits=True)


def check(case, weights):
    with warnings.catch_warnings():
        warnings.simplefilter("error", lanec.Notice)
        np.testing.assert_allclose(logits(case, weights), expected(case)[1][:TOKENS], rtol=0, atol=1e-4)


@pytest.mark.parametrize("names", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=["absent", "alone", "twice"])
def test_a_tied_head(tmp_path, names):
    tensors = weights_of("llama")
    table = tensors.pop(EMBEDDING)
    check("llama", stored(tmp_path, "llama", tensors | {name: table.copy() for name in names}))


@pytest.mark.parametrize(("case", "prefix"), [("llama", "model."), ("gpt2", "transformer.")])
@pytest.mark.parametrize("with_prefix", [True, False])
def test_names_with_or_without_their_prefix(tmp_path, case, prefix, with_prefix):
    tensors = {prefix * with_prefix + name.removeprefix(prefix): x for name, x in weights_of(case).items()}
    check(case, stored(tmp_path, case, tensors))


def test_unread_weights_are_refused_but_mask_buffers_are_not(tmp_path):
    tensors = weights_of("gpt2") | {f"h.0.attn.{name}": np.ones((1, 1, 4, 4), "f") for name in ("bias", "masked_bias")}
    check("gpt2", stored(tmp_path, "gpt2", tensors))
    with pytest.raises(lanec.Error, match=r"does not read: value_head\.weight\n"):
        logits("gpt2", stored(tmp_path, "gpt2", tensors | {"value_head.weight": np.ones(3, "f")}))


def test_mixed_formats_and_rows_that_no_block_divides(tmp_path):
    """Rows of 32 take each block format one after another, and rows of 48 each float format."""
    blocks, floats = ["q8_0", "q4_0", "q5_1", "f16"], ["f16", "bf16", "f32"]
    tensors = {}
    for number, (name, x) in enumerate(weights_of("llama").items()):
        formats = floats if x.shape[-1] % 32 or x.ndim < 2 else blocks
        format = formats[number % len(formats)]
        tensors[name] = format, quantise(x, format)
    file = write_gguf(tmp_path / "mixed.gguf", tensors)
    assert {x.tensor_type.name.lower() for x in gguf.GGUFReader(file).tensors} == {*blocks, *floats}
    rounded = {name: values_of(data, format) for name, (format, data) in tensors.items()}
    expected_logits = logits("llama", rounded, config=golden_config("llama"))
    np.testing.assert_array_equal(logits("llama", file, config=golden_config("llama")), expected_logits)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_and_an_index_as_an_editor_saved_them(tmp_path, encoding):
    folder, tensors = tmp_path / "modèle à moi", weights_of("llama")
    folder.mkdir()
    save_file(tensors, folder / "pièce.safetensors")
    index = {"weight_map": dict.fromkeys(tensors, "pièce.safetensors")}
    config = golden_config("llama") | {"note": "déjà", "limit": float("inf")}
    for name, content in [("config.json", config), ("model.safetensors.index.json", index)]:
        (folder / name).write_text(json.dumps(content, indent="\t", ensure_ascii=False), encoding, newline="\r\n")
    check("llama", folder)
