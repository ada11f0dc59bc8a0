"""Converts each golden with lanec, and has llama.cpp run it, and the file from llama.cpp's own converter.

    python tests/programs/check_converted.py PATH/TO/llama.cpp FOLDER/OF/libllama [case ...]

Needs a C++ compiler. llama.cpp's result on lanec's file must be lanec's own, or else what it gives on the other file.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
from sweep_gguf import LlamaCpp, swept

import lanec
from lanec.lanes.loading import load_model
from lanec.tools.converting.convert import convert
from lanec.weights.checkpoint import read_config

# Some norms of these have this epsilon whatever the config says, and llama.cpp gives them the config's.
FIXED_EPSILON = ("deepseek_v3", "glm4_moe_lite", "kimi_linear", "qwen4")


def check(folder, llama, path):
    """The verdict, and whether it is a fault."""
    part = "text_config." * ("text_config" in read_config(folder))
    config = {f"{part}rms_norm_eps": 1e-6} if folder.name.startswith(FIXED_EPSILON) else None
    model = load_model(weights=folder, config=config, target="cpu", quant="f32")  # or llama.cpp would round inputs
    if reason := convert(model, path, quant_embeddings=True)["only_lanec"]:
        return f"only for lanec: {reason}", False
    lane = lanec.compile(weights=folder, config=config, target="numpy", cache="f32")
    task = "logits" if "score" not in lane.steps and "embed" not in lane.steps else "embed"
    task = "rank" if "score" in lane.steps else task
    found, theirs = llama.logits(path, task), None
    if has_other := folder.with_suffix(".gguf").exists():
        theirs = llama.logits(swept.gguf_with(path, folder.name, {}), task)
    if found is None:  # it has no kernels for some of the goldens' odd sizes
        return ("llama.cpp takes neither file", False) if has_other and theirs is None else ("NOT TAKEN", True)
    if task == "logits" and np.allclose(
        found, lane.sequence().prefill(swept.TOKENS), 0, swept.gguf_tolerance(folder.name)
    ):
        return "as lanec", False
    if theirs is not None and np.allclose(found, theirs, 0, 1e-4):
        return "as with llama.cpp's own file", False
    return "DIFFERS", True


if __name__ == "__main__":
    source, library, *cases = sys.argv[1:]
    warnings.simplefilter("ignore", lanec.Notice)
    folders = sorted(path.parent for path in Path(__file__).parent.glob("*/*/config.json"))
    faults = 0
    with tempfile.TemporaryDirectory() as scratch:
        llama = LlamaCpp(Path(source), Path(library), Path(scratch))
        for folder in folders:
            if folder.name in cases if cases else not folder.name.endswith("_vision"):
                verdict, is_fault = check(folder, llama, Path(scratch, "trial.gguf"))
                print(f"{folder.name}: {verdict}", flush=True)
                faults += is_fault
    sys.exit(faults > 0)
