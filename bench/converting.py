"""Runs llama.cpp's converter on a checkpoint that has no tokenizer. It needs the converter's environment."""

import importlib
import runpy
import sys
from pathlib import Path
from typing import Any


def convert(llama_cpp: Path, checkpoint: Path, outfile: Path, encoding: str) -> None:
    sys.path[:0] = [str(llama_cpp), str(llama_cpp / "gguf-py")]
    text_model = importlib.import_module("conversion.base").TextModel
    prepare = text_model.prepare_metadata

    def without_vocabulary(model: Any, vocab_only: bool) -> None:
        model.set_vocab = model._set_vocab_none
        model.gguf_writer.add_vocab_size(model.hparams["vocab_size"])
        prepare(model, vocab_only)

    text_model.prepare_metadata = without_vocabulary
    sys.argv = ["convert", str(checkpoint), "--outfile", str(outfile), "--outtype", encoding]
    sys.argv += ["--no-mtp"] * needs_no_mtp(checkpoint)
    try:
        runpy.run_path(str(llama_cpp / "convert_hf_to_gguf.py"), run_name="__main__")
    finally:
        text_model.prepare_metadata = prepare


def needs_no_mtp(checkpoint: Path) -> bool:
    """The converter expects layers for drafting in models with gated delta layers, and only they take the flag."""
    return "linear_num_key_heads" in (checkpoint / "config.json").read_text()
