"""A checkpoint that carries its program, as a folder or as `lanec convert` writes it, is damaged, and then run."""

import json
import shutil
import tempfile
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import lanec
from lanec.lanes.loading import load_model
from lanec.tools.converting.convert import convert

from .checkpoints import FIXTURES, copied, use
from .damage import damage_text_file, damaged_bytes, damaged_gguf

MAIN = """use "parts/gain.step"
tensor embed[config.vocab_size, 32]
tensor head[config.vocab_size, 32] from ["head", "embed"]
tensor turned[32, 32]
step decode(token, pos) { return head @ (GAIN * vecmat(embed[token], turned)) }
"""
NAMES = ["main.step", "parts/gain.step", "../x.step", "/x.step", "parts", "parts/../main.step", "nn", "\0.step", ""]


@cache
def originals():
    """A folder, its GGUF, and a bundled type's GGUF. The first result keeps them on disk."""
    keeper = tempfile.TemporaryDirectory()
    folder = Path(shutil.copytree(FIXTURES / "llama", Path(keeper.name, "own"), copy_function=shutil.copyfile))
    (folder / "parts").mkdir()
    (folder / "main.step").write_text(MAIN)
    (folder / "parts/gain.step").write_text("GAIN = 2\n")
    (folder / "config.json").write_text(json.dumps({"vocab_size": 320, "lanec_program": NAMES[:2]}))
    save_file({"embed": np.ones((320, 32), "f4"), "turned": np.eye(32, dtype="f4")}, folder / "model.safetensors")
    files = [Path(keeper.name, name) for name in ("own.gguf", "llama.gguf")]
    for weights, file in zip((folder, FIXTURES / "llama"), files, strict=True):
        convert(load_model(weights=weights, target="cpu", quant="q8_0", threads=1), file)
    return keeper, folder, files


def damaged_folder(random, scratch):
    folder = copied(originals()[1], scratch)
    if (chance := random.random()) < 0.3:
        listed = random.sample(NAMES, random.randint(0, 3))
        (folder / "config.json").write_text(json.dumps({"vocab_size": 320, "lanec_program": listed}))
    elif chance < 0.6:
        damage_text_file(random, folder / "config.json")
    else:
        path = folder / random.choice(NAMES[:2])
        path.write_bytes(damaged_bytes(random, path.read_bytes()))
    return folder


def damaged_file(random, scratch):
    data = damaged_gguf(random, random.choice(originals()[2]), random.choice(["lanec.", "lanec.", ""]))
    (scratch / "model.gguf").write_bytes(data)
    return scratch / "model.gguf"


def case(random, scratch):
    weights = random.choice([damaged_folder, damaged_file, damaged_file])(random, scratch)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if random.random() < 0.2:
            convert(load_model(weights=weights, target="cpu", threads=1), weights := scratch / "again.gguf")
        use(lanec.compile(weights=weights, target="numpy", context=24), random, scratch)
