"""Adds the peers of the encoder and speech benchmarks to the converter's environment."""

from pathlib import Path

from .common import run, say
from .peer import converter_python

NEEDS = ("ctranslate2", "onnxruntime", "pillow")


def peer_python() -> Path:
    """A Python that has torch, transformers, CTranslate2 and ONNX Runtime."""
    python = converter_python()
    ready = python.parent.parent / "peers-ready"
    if not ready.exists():
        say(f"Installing {', '.join(NEEDS)} in {ready.parent}")
        run(python, "-m", "pip", "install", *NEEDS)
        ready.touch()
    return python
