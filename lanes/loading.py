"""Turns the arguments of `lanec.compile` into a model."""

from __future__ import annotations

import ctypes
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from lanec.base.checks import byte_size, names, one_of, whole
from lanec.base.errors import Error, Notice
from lanec.ir.formats import CACHE_FORMATS, PRECISIONS, QUANTS
from lanec.ir.target import Target, find_target
from lanec.lang.sources import Held, ProgramSource, bundled_program, find_program
from lanec.weights.checkpoint import Checkpoint, Weights, open_checkpoint, overlay
from lanec.weights.draft_weights import with_draft_weights
from lanec.weights.gguf_extras import asked_quant

from .backends.base import Backend, backend_class, new_backend
from .model import options as checked
from .model.carried import carried_program
from .model.model import Model

Program = str | os.PathLike[str] | Held | None
AnyModel = TypeVar("AnyModel", bound=Model)


def program_for(program: Program, config: Mapping[str, Any], checkpoint: Checkpoint | None = None) -> ProgramSource:
    """The program that is given, else the one that comes with the checkpoint, else the one for the `model_type`."""
    if isinstance(program, Held):
        return program
    if program is not None:
        if not isinstance(program, str | os.PathLike):
            raise Error(f"`program` cannot be {type(program).__name__}", "give a .step file's path, name or text")
        return find_program(program)
    if checkpoint is not None and (carried := carried_program(checkpoint)):
        return carried
    if "model_type" not in config:
        raise Error("no program is named, and the config has no `model_type` to pick one by", "name a .step file")
    return bundled_program(config["model_type"])


class AutomaticTarget(Target):
    """A GPU that the user did not ask for, so the CPU may still take its place."""


def automatic_target() -> Target:
    """CUDA where it can run, else the CPU. A machine that has NVIDIA's driver is told why it is not used."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return find_target("cpu")
    try:
        backend_class(find_target("cuda")).describe()
    except Error as error:
        return _cpu_instead(error)
    return AutomaticTarget(**vars(find_target("cuda")))


def chosen_target(target: str, device: object) -> Target:
    """Whoever names a GPU does not want the CPU in its place."""
    if target != "auto":
        return find_target(str(target))
    return automatic_target() if device is None else find_target("cuda")


def _cpu_instead(reason: Error) -> Target:
    warnings.warn(f"running on the CPU: {reason}", Notice, stacklevel=1)
    return find_target("cpu")


def open_backend(model: AnyModel) -> tuple[AnyModel, Backend]:
    """The model as it will run, and its back end. With `auto`, a bad build for the GPU leaves the model on the CPU."""
    options = model.options
    if isinstance(model.target, AutomaticTarget) and options.stream is None and not options.device_results:
        from lanec.codegen.cuda.toolchain import BadBuild

        try:
            return model, new_backend(model)
        except BadBuild as error:
            model = replace(model, target=_cpu_instead(error))
    return model, new_backend(model)


def _switched_off(without: tuple[str, ...], optimize: bool) -> tuple[str, ...]:
    if optimize and not without:
        return ()  # so a warm start need not import the passes
    from lanec.ir.pipeline import PASSES

    chosen = tuple(one_of("without", name, PASSES) for name in without)
    return chosen if optimize else PASSES


def load_model(
    program: Program = None,
    *,
    weights: Weights,
    config: Mapping[str, Any] | None = None,
    target: str = "auto",
    context: int | None = None,
    threads: int | None = None,
    quant: str | None = None,
    cache: str | None = None,
    precision: str = "auto",
    chunk: int | None = None,
    optimize: bool = True,
    without: str | Iterable[str] = (),
    capture: str | Iterable[str] = (),
    edit: str | Iterable[str] = (),
    edit_positions: int = checked.DEFAULT_EDIT_POSITIONS,
    prefetch: checked.Prefetch = "auto",
    device: int | None = None,
    stream: Any = None,
    device_results: bool = False,
    memory: int | str | None = None,
    lora_rank: int | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    draft: bool | Weights | None = None,
) -> Model:
    """The options, and the program with the config, are checked before any weights are fetched."""
    found = chosen_target(target, device)
    checked.check_device_options(found, stream, device_results)
    path = None if program is None else program_for(program, {})
    off = _switched_off(names("without", without), optimize)
    options = checked.Options(
        context=checked.context_for({}, context),
        threads=checked.thread_count(threads),
        chunk=checked.DEFAULT_CHUNK if chunk is None else whole("chunk", chunk, 1, checked.MAX_CHUNK),
        quant=None if quant is None else one_of("quant", quant, QUANTS),
        cache=None if cache is None else one_of("cache", cache, CACHE_FORMATS),
        without=off,
        capture=names("capture", capture),
        edit=names("edit", edit),
        edit_positions=whole("edit_positions", edit_positions, 1, checked.MAX_CONTEXT),
        prefetch=checked.prefetch_threads(prefetch),
        device=checked.device_index(found, device),
        stream=stream,
        device_results=bool(device_results),
        memory=None if memory is None else byte_size("memory", memory),
        lora_rank=None if lora_rank is None else whole("lora_rank", lora_rank, 1, checked.MAX_LORA_RANK),
        precision=one_of("precision", precision, PRECISIONS),
        chat_template=checked.template_text(chat_template),
    )

    apart = None if draft is None or isinstance(draft, bool) else open_checkpoint(draft)
    drafting = apart.config if apart else draft if draft is None else bool(draft)

    def model_of(checkpoint: Checkpoint) -> Model:
        merged = overlay(checkpoint.config, config)
        asked = options.quant or asked_quant(checkpoint.metadata or {})
        own = replace(options, context=checked.context_for(merged, context), quant=asked)
        return Model(path or program_for(None, merged, checkpoint), merged, checkpoint, found, own, draft=drafting)

    checkpoint = open_checkpoint(weights, vet=lambda preview: model_of(preview).lifted)
    return model_of(with_draft_weights(checkpoint, apart) if apart else checkpoint)
