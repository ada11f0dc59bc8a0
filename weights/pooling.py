"""What a sentence-transformers checkpoint does before and after its model, as `config.pooling`."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from lanec.base.errors import Error

from .files import DOWNLOAD_AGAIN
from .text_files import optional_json, parse_json, read_json, read_text

MODULES, MODEL_SETTINGS = "modules.json", "config_sentence_transformers.json"
# The Transformer module's settings are in the first of these that has any.
SETTINGS = tuple(
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
OLD_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
VECTOR = "sentence_embedding"
OUTPUTS = {"last_hidden_state": ["token_embeddings"], "pooler_output": [VECTOR], "logits": ["scores", "causal_logits"]}
TASKS = {"feature-extraction": "last_hidden_state", "sequence-classification": "logits", "text-generation": "logits"}
WITH_WEIGHTS, WEIGHTS = ("Dense", "LayerNorm"), "model.safetensors"
WITH_SETTINGS = ("Pooling", "Normalize", "Dense", "LogitScore")
TANH = "torch.nn.modules.activation.Tanh"
# Arguments for transformers that choose how a result is computed or padded, but not what it is.
HARMLESS = {"trust_remote_code", "attn_implementation", "dtype", "torch_dtype", "use_cache", "use_fast", "padding"}


class Module(NamedTuple):
    kind: str  # the class's name; its whole path, if it is not the library's
    path: PurePosixPath


def read_pooling(folder: Path) -> dict[str, Any] | None:
    """The pooling settings for the folder that holds the weights. None for other checkpoints."""
    if (root := _root(folder)) is None:
        return None
    modules, model = _modules(root), optional_json(root / MODEL_SETTINGS)
    settings = next(filter(None, (optional_json(folder / name) for name in SETTINGS)), {})
    try:
        inputs, unsupported = _inputs(settings)
        output = _output(settings, unsupported)
        if (kind := model.get("model_type", "SentenceTransformer")) not in ("SentenceTransformer", "CrossEncoder"):
            unsupported.append(f"model_type: {kind}")
        if modules[0].kind == "Transformer" and not os.path.samefile(root / modules[0].path, folder):
            unsupported.append(f"the Transformer module in {modules[0].path}")
        return {
            **_after_model(root, modules, output),
            **inputs,
            "scores": kind == "CrossEncoder",
            "template": "chat" if "message" in (settings.get("modality_config") or ()) else None,
            "prompts": dict(model.get("prompts") or {}),
            "default_prompt_name": model.get("default_prompt_name"),
            "truncate_dim": model.get("truncate_dim"),
            "activation": model.get("activation_fn") if kind == "CrossEncoder" else None,
            "unsupported": unsupported,
        }
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as fault:
        raise Error(f"the sentence-transformers files in {root} are malformed: {fault!r}", DOWNLOAD_AGAIN) from None


def model_folder(root: Path) -> Path:
    """Early versions keep the weights in a folder of the first module's own."""
    if not os.path.lexists(root / MODULES):
        return root
    first = _modules(root)[0]
    return root / first.path if first.kind == "Transformer" and (root / first.path).is_dir() else root


def module_files(root: Path) -> Iterator[str]:
    """The files that `read_pooling` looks for, as far as those in `root` tell."""
    yield MODULES
    if os.path.lexists(root / MODULES):
        yield MODEL_SETTINGS
        yield from SETTINGS[:1] if os.path.lexists(root / SETTINGS[0]) else SETTINGS
        yield from (str(path / "config.json") for kind, path in _modules(root) if kind in WITH_SETTINGS)


def module_weights(folder: Path) -> dict[str, Path]:
    """The files with the weights of the modules that follow the model in `folder`, by the start of their names."""
    if (root := _root(folder)) is None:
        return {}
    numbered = enumerate(_modules(root))
    return {_module_name(place): root / path / WEIGHTS for place, (kind, path) in numbered if kind in WITH_WEIGHTS}


def _module_name(place: int) -> str:
    return f"modules.{place}"


def _root(folder: Path) -> Path | None:
    if os.path.lexists(folder / MODULES):
        return folder
    folder = Path(os.path.abspath(folder))
    with suppress(Error):  # a file of that name above the weights may be anyone's
        if model_folder(folder.parent) == folder != folder.parent:
            return folder.parent
    return None


def _modules(root: Path) -> list[Module]:
    listed, modules = parse_json(read_text(root / MODULES), str(root / MODULES)), []
    try:
        for entry in listed or [None]:
            name, path = entry["type"], PurePosixPath(entry["path"])
            if path.is_absolute() or ".." in path.parts:
                raise Error(f"{root / MODULES} points outside its folder, to {path}", "keep the modules beside it")
            modules.append(Module(name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name, path))
    except (AttributeError, KeyError, TypeError) as fault:
        raise Error(f"the modules of {root / MODULES} are malformed: {fault!r}", "download them again") from None
    return modules


def _after_model(root: Path, modules: list[Module], output: str | None) -> dict[str, Any]:
    """Modules run in the list's order, so those on a vector count only once there is one, and until the next."""
    found: dict[str, Any] = {"mode": "pooler" if output == "pooler_output" else None, "include_prompt": True}
    on_vector, others = list[dict[str, Any]](), set()
    for place, (kind, path) in enumerate(modules):
        read = optional_json if kind == "Normalize" else read_json
        settings = read(root / path / "config.json") if place and kind in WITH_SETTINGS else {}
        if kind == "Pooling" and place:
            found |= {"mode": _mode(settings), "include_prompt": bool(settings.get("include_prompt", True))}
            on_vector = []
        elif kind == "LogitScore" and place:
            found |= {"true_token_id": settings["true_token_id"], "false_token_id": settings.get("false_token_id")}
        elif (kind == "Normalize" and place) or (kind in WITH_WEIGHTS and found["mode"]):
            last = "scores" if kind == "Dense" and place == len(modules) - 1 else VECTOR
            names = {settings.get("module_input_name")} - {VECTOR}
            names |= {settings.get("module_output_name")} - {VECTOR, last}
            others |= {f"{kind} of {name}" for name in names if name}
            module = {"kind": kind, "name": _module_name(place)} | (_dense(settings) if kind == "Dense" else {})
            on_vector += [module] * bool(found["mode"])
        elif kind != ("Dropout" if place else "Transformer"):
            others.add(kind)
    normalize = bool(on_vector) and on_vector[-1]["kind"] == "Normalize"
    before = on_vector[: len(on_vector) - normalize]
    return found | {"modules": before, "normalize": normalize, "other_modules": sorted(others)}


def _dense(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "width": settings["out_features"],
        "bias": bool(settings.get("bias", True)),
        "activation": settings.get("activation_function", TANH),
        "residual": bool(settings.get("use_residual")),
    }


def _mode(settings: dict[str, Any]) -> str:
    """Older files have a flag for each mode. Several are joined, for the program to refuse by name."""
    flagged = [key.removeprefix("pooling_mode_") for key, on in settings.items() if "pooling_mode_" in key and on]
    modes = settings.get("pooling_mode") or [OLD_MODES.get(mode, mode) for mode in flagged] or "mean"
    return modes if isinstance(modes, str) else "+".join(modes)


def _output(settings: Mapping[str, Any], unsupported: list[str]) -> str | None:
    """Which of the model's results goes on to the other modules."""
    task = settings.get("transformer_task", "feature-extraction")
    if task not in TASKS:
        unsupported.append(f"transformer_task: {task}")
    if (modalities := settings.get("modality_config")) is None:
        return TASKS.get(task)
    text = modalities.get("text") or {}
    output = str(text.get("method_output_name"))
    usual = text.get("method") == "forward" and settings.get("module_output_name") in OUTPUTS.get(output, ())
    if not usual or ("message" in modalities and modalities["message"] != text | {"format": "flat"}):
        unsupported.append("modality_config")
    return output


def _inputs(settings: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """How text becomes tokens, and the names of the settings that nothing here accounts for."""

    def arguments(old: str, new: str) -> dict[str, Any]:
        return dict(settings.get(old, settings.get(new)) or {})

    tokenizer, calls = arguments("tokenizer_args", "processor_kwargs"), settings.get("processing_kwargs") or {}
    call = {**(calls.get("text") or {}), **(calls.get("common") or {})}
    fixed, limit = call.pop("max_length", None), tokenizer.pop("model_max_length", settings.get("max_seq_length"))
    if call.get("truncation") in (True, "longest_first"):
        del call["truncation"]
    inputs = {
        "max_tokens": fixed or limit,
        "query_tokens": fixed or settings.get("query_length"),
        "document_tokens": fixed or settings.get("document_length"),
        "truncation_side": tokenizer.pop("truncation_side", None),
        "lower_case": bool(settings.get("do_lower_case")),
    }
    left = {
        "processor_kwargs": tokenizer,
        "processing_kwargs": call | (calls.get("chat_template") or {}),
        "model_kwargs": arguments("model_args", "model_kwargs"),
        "config_kwargs": arguments("config_args", "config_kwargs"),
    }
    unsupported = [f"{part}.{key}" for part, keys in left.items() for key in keys if key not in HARMLESS]
    return inputs, unsupported + [key for key in ("query_expansion", "tokenizer_name_or_path") if settings.get(key)]
