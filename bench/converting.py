"""Runs llama.cpp's converter on a checkpoint with random weights. It needs the converter's environment."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any


def convert(
    llama_cpp: Path, checkpoint: Path, outfile: Path, encoding: str, *flags: str, pretokenizer: str | None = None
) -> None:
    """With `pretokenizer`, the vocabulary is kept under that name: the converter knows only released tokenizers."""
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    text_model = importlib.import_module("conversion.base").TextModel
    prepare, recognise = text_model.prepare_metadata, text_model.get_vocab_base_pre

    def without_vocabulary(model: Any, vocab_only: bool) -> None:
        model.set_vocab = model._set_vocab_none
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])
        model.gguf_writer.kv_data[0].pop("tokenizer.chat_template", None)  # the converter's own, for some models
        prepare(model, vocab_only)

    if pretokenizer:
        text_model.get_vocab_base_pre = lambda *_: pretokenizer
    else:
        text_model.prepare_metadata = without_vocabulary
    sys.argv = ["convert", str(checkpoint), "--outfile", str(outfile), "--outtype", encoding, *flags]
    sys.argv += ["--no-mtp"] * needs_no_mtp(checkpoint)
    try:
        runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")
    finally:
        text_model.prepare_metadata, text_model.get_vocab_base_pre = prepare, recognise


def needs_no_mtp(checkpoint: Path) -> bool:
    """The converter expects layers for drafting in models with gated delta layers, and only they take the flag."""
    config = (checkpoint / "config.json").read_text()
    return "linear_num_key_heads" in config and "mtp_num_hidden_layers" not in config
