"""A checkpoint with one damaged file is opened, compiled for the interpreter, run and saved."""

import json
import shutil
import warnings
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import lanec
from lanec.weights.checkpoint import open_checkpoint

from .damage import damage_safetensors, damage_text_file, damaged_gguf

TESTS = Path(__file__).parents[1]
FIXTURES, GOLDENS = TESTS / "weights/fixtures", TESTS / "programs/goldens"
ENCODERS = TESTS / "programs/encoder_goldens"
FOLDERS = sorted(path.parent for path in GOLDENS.glob("*/config.json"))
GGUFS = sorted([*GOLDENS.glob("*.gguf"), *FIXTURES.glob("*-q8_0.gguf")])
WITH_SIDE_FILES = [ENCODERS / name for name in ("bert", "bert_scores", "t5", "qwen3_5_vision")]
WITH_SIDE_FILES += [FIXTURES / "llama", TESTS / "lanes/speech/golden"]
PARTS = sorted(FIXTURES.glob("llama-split-*"))


@cache
def config_entries():
    """Of all models together, so that a config may gain a key that it lacks."""
    configs = (json.loads((folder / "config.json").read_text()) for folder in FOLDERS)
    return {key: value for config in configs for key, value in config.items()} | {"quantization_config": {"bits": 4}}


def copied(folder, scratch):
    return Path(shutil.copytree(folder, scratch / folder.name, copy_function=shutil.copyfile))


def config(random, scratch):
    folder = copied(random.choice(FOLDERS), scratch)
    damage_text_file(random, folder / "config.json", config_entries())
    return folder


def side_files(random, scratch):
    """Of models that read more than `config.json`."""
    folder = copied(random.choice(WITH_SIDE_FILES), scratch)
    damage_text_file(random, random.choice(sorted(folder.rglob("*.json"))))
    return folder


def safetensors(random, scratch):
    folder = copied(random.choice(FOLDERS), scratch)
    damage_safetensors(random, folder / "model.safetensors")
    return folder


def shards(random, scratch):
    folder = copied(GOLDENS / "llama", scratch)
    tensors = {name: source.values() for name, source in open_checkpoint(folder).tensors.items()}
    places = {name: f"{number % 2}.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: x for name, x in tensors.items() if places[name] == file}, folder / file)
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    if random.random() < 0.7:
        damage_text_file(random, index)
    else:
        damage_safetensors(random, folder / "1.safetensors")
    return folder


def gguf(random, scratch):
    (scratch / "model.gguf").write_bytes(damaged_gguf(random, random.choice(GGUFS)))
    return scratch / "model.gguf"


def split_gguf(random, scratch):
    bad = random.choice(PARTS)
    for part in PARTS:
        whole = random.choice(PARTS) if random.random() < 0.03 else part
        (scratch / part.name).write_bytes(damaged_gguf(random, part) if part is bad else whole.read_bytes())
    return scratch / random.choice(PARTS).name


def use(lane, random, scratch):
    if "embed" in lane.steps:
        lane.embed("a b")
    elif "score" in lane.steps:
        lane.rerank("a", ["b"])
    elif "level" in lane.steps:
        lane.transcribe(np.sin(np.arange(4000, dtype=np.float32)), rate=16000).result()
    elif "see" in lane.steps:
        list(lane.generate([64, 66, 65], 1, images=np.zeros((8, 8, 3), np.uint8)))
    else:
        sequence = lane.sequence()
        list(lane.generate("a" if lane.optional_tokenizer else [1], 2, sequence=sequence))
        if random.random() < 0.3:
            sequence.save(scratch / "saved")
            lane.restore(scratch / "saved")


def case(random, scratch):
    (make,) = random.choices([config, side_files, safetensors, shards, gguf, split_gguf], [5, 5, 2, 1, 5, 1])
    weights = make(random, scratch)
    checkpoint = open_checkpoint(weights)
    dict(checkpoint.metadata or {})
    for source in checkpoint.tensors.values():
        assert source.values().shape == source.shape
    program = "qwen3_5_vision" if weights.name == "qwen3_5_vision" else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        lane = lanec.compile(program, weights=weights, target="numpy", context=random.choice([24, 24, None]))
        use(lane, random, scratch)
