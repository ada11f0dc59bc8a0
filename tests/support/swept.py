"""What the sweeps and the test of their records share: changed checkpoints, and what lanec gives for them."""

import copy
import json
import math
import warnings
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from encoder_goldens import program_of
from tiny_whisper import WHISPER, chirps

import lanec
from lanec.lanes.tasks.embedding import result_width, run_task
from lanec.lanes.tasks.image_tokens import TokenLayout
from lanec.weights.text_files import bundled

PROGRAMS = Path(__file__).parents[1] / "programs"
RECORD, GGUF_RECORD = PROGRAMS / "sweep.jsonl", PROGRAMS / "sweep_gguf.jsonl"
CHECKPOINTS = {path.parent.name: path.parent for path in sorted(PROGRAMS.glob("*goldens/*/config.json"))}
CHECKPOINTS["whisper"] = WHISPER
del CHECKPOINTS["qwen"]  # transformers has no such model
EMBEDDER_GGUFS = {
    path.stem: path
    for folder in ("encoder_goldens", "pooled_decoders")
    for path in sorted(PROGRAMS.glob(f"{folder}/*.gguf"))
}
ABSENT = "(absent)"
TOKENS = [3, 17, 5, 11, 23, 8, 13, 2, 19, 7]  # more than the goldens' windows, and within their trained lengths
CELLS = (2, 3)  # of the image: its lines, and its width
SOUND = chirps(1.5, 0)


def config_of(case):
    return json.loads((CHECKPOINTS[case] / "config.json").read_text())


def is_encoder(case):
    """Whether the reference gives hidden states or scores, and no logits."""
    return case.startswith("bert") or (case in CHECKPOINTS and (CHECKPOINTS[case] / "modules.json").exists())


def changed(config, changes):
    """`changes` has dotted keys. Unlike `--set`, it replaces a part whole, and can leave a key out."""
    config = copy.deepcopy(config)
    for dotted, value in changes.items():
        *path, key = dotted.split(".")
        part = config
        for name in path:
            part = part.setdefault(name, {})
        if value == ABSENT:
            part.pop(key, None)
        else:
            part[key] = copy.deepcopy(value)
    return config


def folder_with(folder, config, case, weights=None):
    """The case's checkpoint under another config, or with other weights too."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    links = {"model.safetensors": weights or CHECKPOINTS[case] / "model.safetensors"}
    links |= {path.name: path for path in CHECKPOINTS[case].glob("preprocessor_config.json")}
    for name, target in links.items():
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(target)
    return folder


@cache
def gguf_parts(case):
    """The architecture, the keys with their types, and the tensors in f32 or i32."""
    reader = gguf.GGUFReader(EMBEDDER_GGUFS.get(case) or PROGRAMS / "goldens" / f"{case}.gguf")
    keys = {key: (field.contents(), *field.types) for key, field in reader.fields.items() if "GGUF." not in key}
    tensors = {
        tensor.name: tensor.data if tensor.data.dtype == np.int32 else gguf.dequantize(tensor.data, tensor.tensor_type)
        for tensor in reader.tensors
    }
    return keys.pop("general.architecture")[0], keys, tensors


def gguf_with(path, case, changes):
    """A change is to a key, which has `{arch}` in its name, or to a tensor: its shape, or 0 for zeros."""
    architecture, keys, tensors = gguf_parts(case)
    keys, tensors, kinds = dict(keys), dict(tensors), gguf.GGUFValueType
    kind_of = {bool: kinds.BOOL, int: kinds.UINT32, float: kinds.FLOAT32, str: kinds.STRING}
    for name, value in changes.items():
        key = name.format(arch=architecture)
        if value == ABSENT:
            (keys if key in keys else tensors).pop(key, None)
        elif key == name:
            tensors[name] = np.random.default_rng(0).uniform(1.5, 3, value).astype("f") if value else 0 * tensors[name]
        elif isinstance(value, list):
            is_wide = kinds.UINT64 in keys.get(key, ())[1:]
            keys[key] = value, kinds.ARRAY, kinds.UINT64 if is_wide else kind_of[type(value[0])]
        else:
            keys[key] = value, kind_of[type(value)]
    writer = gguf.GGUFWriter(path, architecture)
    for key, entry in keys.items():
        writer.add_key_value(key, *entry)
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def cells_of(config):
    """The image's lines, and its width. Some models take only a square."""
    count = config.get("mm_tokens_per_image")
    return (math.isqrt(count),) * 2 if isinstance(count, int) else CELLS


def image(side, cells):
    return np.random.default_rng(0).integers(256, size=(cells[0] * side, cells[1] * side, 3), dtype=np.uint8)


def image_prompt(image_token, cells):
    return [5, 64, *[image_token] * math.prod(cells), 65, 7]


def lane_for(case, weights):
    program, context = program_of(case), len(TOKENS) + 3 * case.startswith("gemma3_vision")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lanec.Notice)
        return lanec.compile(program, weights=weights, target="numpy", cache="f32", context=context, optimize=False)


def our_result(case, weights):
    """Logits; or for an encoder, its hidden states or scores. Raises `lanec.Error` for a refusal."""
    lane, tokens = lane_for(case, weights), TOKENS
    if Path(weights).suffix == ".gguf" and case in EMBEDDER_GGUFS:
        if not case.endswith("_scores"):
            return lane.embed([tokens])
        result_width(lane, "score")
        return np.array(run_task(lane, "score", [(tokens, [0] * len(tokens))]))
    if is_encoder(case):  # a change may have made a decoder of it, or of a decoder one that pools
        lane.signature("encode")
    else:
        lane.vocab_size  # noqa: B018
    with lane.sequence() as sequence:
        if "score" in lane.steps:
            return sequence.call("score", tokens, [0] * len(tokens))
        if "decode" not in lane.steps:
            return sequence.call("encode", tokens)
        if "level" in lane.steps:
            from lanec.lanes.tasks.framing import WindowReader
            from lanec.lanes.tasks.whisper.settings import framing_of

            hops, frames = WindowReader([SOUND], framing_of(lane.config)).window(0)
            sequence.call("encode", hops, frames, sequence.call("level", hops))
        elif "encode" in lane.steps:
            sequence.call("encode", tokens[::-1])
        elif "see" in lane.steps:
            side, (lines, width) = lane.signature("see").params[0].shape[1], cells_of(lane.config)
            cells = image(side, (lines, width)).reshape(lines, side, width, side, 3).swapaxes(1, 2)
            sequence.call("see", cells.reshape(-1, side, side, 3), width)
            token = TokenLayout(bundled("images.json")[lane.backend.variables["image_scheme"]], lane).image
            return sequence.prefill(image_prompt(token, (lines, width)))  # an image's own rows may give no logits
        return sequence.prefill(tokens, all_logits=True)


def sample(result):
    """The few values that the record keeps: the last of the last row, which every earlier token bears on."""
    return [round(float(value), 6) for value in np.ravel(result)[-3:]]


def read_record(path):
    """Rows of a case, its changes, and the `sample` of the reference's result, or none where lanec refuses."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_record(path, case, rows):
    kept = [row for row in read_record(path) if row[0] != case]
    rows = sorted([*kept, *([case, *row] for row in rows)], key=lambda row: row[0])
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def gguf_tolerance(case):
    """llama.cpp looks GELU up in a table of f16 values, and has only its tanh form."""
    with_gelu = ("gpt2", "gemma", "falcon", "bert", "distilbert", "roberta", "xlm_roberta", "embedding_gemma")
    return 1e-2 if case.startswith(with_gelu) else 1e-4
