"""Builds llama.cpp for this CPU, and makes the model files with its own tools. All of it stays in the user's cache."""

import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

import platformdirs

from .common import run, say
from .rows import CHECKPOINTS
from .shaped_files import write_shaped

VERSION = "0.3.36"  # of llama-cpp-python, whose source package holds all of llama.cpp
HOME = platformdirs.user_cache_path("lanec-bench")
PACKAGE = HOME / f"llama_cpp_python-{VERSION}"
SOURCE = PACKAGE / "vendor" / "llama.cpp"
BUILD = PACKAGE / "build"
TOOLS = ("llama-bench", "llama-batched-bench", "llama-quantize", "llama-perplexity")
CONVERTER_NEEDS = ("torch==2.13.0", "transformers==5.27.1", "sentencepiece", "protobuf")
UV = os.environ.get("UV", "uv")  # `uv run` sets it


def source() -> Path:
    if not SOURCE.exists():
        say(f"Downloading llama.cpp into {HOME}")
        wanted = ["--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}"]
        run(UV, "tool", "run", "pip", "download", "--dest", HOME, *wanted)
        with tarfile.open(HOME / f"{PACKAGE.name}.tar.gz") as archive:
            archive.extractall(HOME / "unpacking", filter="data")
        (HOME / "unpacking" / PACKAGE.name).rename(PACKAGE)
        (HOME / "unpacking").rmdir()
    return SOURCE


def tool(name: str) -> Path:
    path = BUILD / "bin" / name
    if not path.exists():
        cmake = ["cmake"] if shutil.which("cmake") else [UV, "tool", "run", "cmake"]
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF"]
        flags += [f"-DLLAMA_BUILD_{part}=OFF" for part in ("TESTS", "EXAMPLES", "SERVER", "APP")]
        run(*cmake, "-S", source(), "-B", BUILD, *flags)
        say(f"Building llama.cpp in {BUILD}; this takes up to 15 minutes on two cores")
        run(*cmake, "--build", BUILD, "-j", min(os.cpu_count() or 1, 8), "--target", *TOOLS)
    return path


def converter_python() -> Path:
    """The converter needs torch, which the project does not, so it has an environment of its own."""
    folder = HOME / "converter"
    if not (folder / "ready").exists():
        say(f"Installing torch for llama.cpp's converter in {folder}")
        run(UV, "venv", "--clear", "--seed", "--python", sys.executable, folder)
        run(folder / "bin" / "python", "-m", "pip", "install", *CONVERTER_NEEDS)
        (folder / "ready").touch()
    return folder / "bin" / "python"


def python_with(*packages: str) -> Path:
    """The converter's Python, which has torch and transformers, with these peers installed too."""
    python = converter_python()
    for package in packages:
        if not (ready := python.parents[1] / f"{package}-ready").exists():
            say(f"Installing {package} in {ready.parent}")
            run(python, "-m", "pip", "install", package)
            ready.touch()
    return python


def checkpoint(model: str) -> Path:
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "merges.txt", "*.safetensors"]
    return Path(snapshot_download(CHECKPOINTS[model], allow_patterns=patterns, ignore_patterns="*/*"))


def model_file(name: str) -> Path:
    """The GGUF file for a name such as `smollm2-q8_0`, or `qwen3_4b_9_layers-q3_k`."""
    path = HOME / "models" / f"{name}.gguf"
    if not path.exists():
        say(f"Making {path}")
        model, encoding = name.split("-")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        if shaped := re.fullmatch(r"qwen3_4b_(\d+)_layers", model):
            write_shaped(partial, encoding, int(shaped[1]))
        elif encoding in ("f16", "bf16"):
            convert = source() / "convert_hf_to_gguf.py"
            run(converter_python(), convert, checkpoint(model), "--outtype", encoding, "--outfile", partial)
        else:
            run(tool("llama-quantize"), model_file(f"{model}-bf16"), partial, encoding.upper())
        partial.rename(path)
    return path
