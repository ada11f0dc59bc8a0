"""Holds the small GGUF types against ggml, on a file in which llama-quantize gives each to some of SmolLM2's matrices.

Every weight must be what ggml's dequantiser gives, and the perplexity must be that of llama.cpp on those weights as
f32. Its own kernels for most of these types round the inputs more coarsely, with one step for 256.
"""

import ctypes
import sys
import tempfile
import warnings
from itertools import cycle
from pathlib import Path

import gguf
import numpy as np

from lanec import compile as compile_lane
from lanec.weights.checkpoint import open_checkpoint

from . import peer
from .common import lanec, options, run
from .quality import WINDOW, peer_perplexity, prose

# The coarsest go to the middle layers, which can best bear them. Only the down matrices have rows of whole blocks.
TYPES = ["iq4_xs", "q3_k", "iq3_s", "iq3_xxs", "q2_k", "iq2_s", "iq2_xs", "iq2_xxs", "nvfp4"]
TYPES += ["iq1_m", "iq1_s", "tq2_0", "tq1_0", "q2_0", "q1_0"]
LAYERS = dict(zip(range(4, 28), cycle(TYPES), strict=False))
OUTPUTS, INPUTS = 576, 1536
WINDOWS, TOLERANCE = 2, 0.01


def make_file(folder: Path, threads: int) -> Path:
    """The lowest types need an importance matrix. Here all inputs count the same."""
    writer = gguf.GGUFWriter(folder / "importance.gguf", "imatrix")
    writer.add_array("imatrix.datasets", ["none"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 1)
    for layer in LAYERS:
        writer.add_tensor(f"blk.{layer}.ffn_down.weight.in_sum2", np.ones((1, INPUTS), np.float32))
        writer.add_tensor(f"blk.{layer}.ffn_down.weight.counts", np.ones((1, 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    types = [word for layer, name in LAYERS.items() for word in ("--tensor-type", rf"blk\.{layer}\.ffn_down={name}")]
    files = [peer.model_file("smollm2-bf16"), folder / "mixed.gguf"]
    run(peer.tool("llama-quantize"), "--imatrix", folder / "importance.gguf", *types, *files, "Q8_0", threads)
    return files[1]


def by_ggml(blocks: np.ndarray, name: str) -> np.ndarray:
    library = ctypes.CDLL(str(next(peer.tool("llama-quantize").parent.glob("libggml-base.*"))))
    values = np.empty((OUTPUTS, INPUTS), np.float32)
    dequantise = getattr(library, f"dequantize_row_{name.replace('_k', '_K')}")
    dequantise(blocks.ctypes, values.ctypes, ctypes.c_int64(values.size))
    return values


def same_weights(model: Path, program: Path) -> bool:
    """Through the CPU's kernels, and as the interpreter reads them."""
    names = {layer: f"model.layers.{layer}.mlp.down_proj.weight" for layer in LAYERS}
    lines = [f'tensor w{layer}[{OUTPUTS}, {INPUTS}] from "{name}"' for layer, name in names.items()]
    program.write_text("\n".join([*lines, f"step rows(ids[T]) {{ return {', '.join(f'w{n}[ids]' for n in names)} }}"]))
    tensors, same = open_checkpoint(model).tensors, True
    warnings.filterwarnings("ignore", "the program never reads")
    with compile_lane(program, weights=model, target="cpu") as lane:
        results = lane.sequence().call("rows", np.arange(OUTPUTS))
    for (layer, name), got in zip(LAYERS.items(), results, strict=True):
        source = tensors[names[layer]]
        expected = by_ggml(source.blocks(), source.format)
        errors = [np.abs(values - expected).max() for values in (got, source.values())]
        print(f"layer {layer}, {source.format}: off by {errors[0]:g} in the kernels, and {errors[1]:g} in NumPy")
        same &= source.format == name and not any(errors)
    return same


def main() -> None:
    threads = options(__doc__).parse_args().threads
    with tempfile.TemporaryDirectory() as name:
        model, text = make_file(Path(name), threads), Path(name, "prose.txt")
        same = same_weights(model, Path(name, "rows.step"))
        text.write_text(prose(), encoding="utf-8")
        sizes = ["--window", WINDOW, "--windows", WINDOWS]
        ours = lanec("perplexity", "--weights", model, "--file", text, "--threads", threads, *sizes)["perplexity"]
        run(peer.tool("llama-quantize"), "--allow-requantize", model, floats := Path(name, "f32.gguf"), "F32", threads)
        theirs, exact = (peer_perplexity(file, text, WINDOWS, threads) for file in (model, floats))
    print(f"Perplexity: {ours:.3f}. llama.cpp's is {theirs:.3f}, and {exact:.3f} on the same weights as f32.")
    sys.exit(not (same and abs(ours / exact - 1) < TOLERANCE))


if __name__ == "__main__":
    main()
