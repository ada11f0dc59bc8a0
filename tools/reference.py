"""Another implementation of a model, to hold a program against: transformers, in f32 on the CPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Protocol

import numpy as np

from lanec.base.errors import Error, Notice
from lanec.base.extras import imported
from lanec.weights.checkpoint import Checkpoint

SHOWN_MISSING = 4


class Ends(NamedTuple):
    """What a layer took and gave, for all tokens at once."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


class Reference(Protocol):
    name: str

    def logits(self, tokens: list[int]) -> np.ndarray:
        """A row for each token."""

    def layers(self, tokens: list[int]) -> Mapping[str, Ends]:
        """What each layer took and gave, by its path."""

    def watch(self, tokens: list[int], see: Callable[[np.ndarray], None]) -> None:
        """Shows each value that is computed, in any layout."""


class Transformers:
    """transformers as the reference. It reads only safetensors, and runs no code from the checkpoint."""

    name = "transformers"

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
        if checkpoint.folder is None:
            hint = "name the Hugging Face checkpoint that has the same weights, with `--reference`"
            raise Error(f"transformers cannot load {checkpoint.label}", hint)
        self.torch, transformers = (imported(name, "verify", "this comparison") for name in ("torch", "transformers"))
        kind = config.get("model_type")
        if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
            message = f"transformers {transformers.__version__} has no model_type `{kind}`"
            raise Error(message, "update transformers, or verify against the interpreter")
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        nested = "text_config" in config
        try:
            self.model, report = (
                transformers.AutoModelForImageTextToText if nested else transformers.AutoModelForCausalLM
            ).from_pretrained(
                checkpoint.folder,
                config=transformers.AutoConfig.for_model(**config),
                dtype=self.torch.float32,
                attn_implementation="eager",  # the others may leave out soft caps
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        except Exception as error:  # it has no common base for its errors
            hint = "check that the config is this checkpoint's, or name another with `--reference`"
            raise Error(f"transformers cannot load {checkpoint.label}: {error}", hint) from None
        if missing := sorted(report["missing_keys"]):
            some = ", ".join(missing[:SHOWN_MISSING]) + ", …" * (len(missing) > SHOWN_MISSING)
            warnings.warn(f"transformers found no {some}, and uses random values", Notice, stacklevel=2)

    def logits(self, tokens: list[int]) -> np.ndarray:
        try:
            with self.torch.no_grad():
                return self.model(self.torch.tensor([tokens]), use_cache=False).logits[0].numpy()
        except (RuntimeError, IndexError) as error:
            raise Error(f"transformers cannot run these tokens: {error}", "give fewer, or lower ids") from None

    def layers(self, tokens: list[int]) -> dict[str, Ends]:
        found: dict[str, Ends] = {}
        paths = {module: path for path, module in self.model.named_modules()}

        # Copies, taken at once: a module may change its input in place, and the next one its output.
        def entering(module: Any, arguments: Any, keywords: Any) -> None:
            ends = found.setdefault(paths[module], Ends([], []))
            ends.inputs.extend(x.copy() for x in self._arrays([*arguments, *keywords.values()]))

        def leaving(module: Any, _: Any, result: Any) -> None:
            found[paths[module]].outputs.extend(x.copy() for x in self._arrays(result))

        with ExitStack() as hooks:
            for module in paths:
                hooks.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leaving))
            self.logits(tokens)
        return found

    def watch(self, tokens: list[int], see: Callable[[np.ndarray], None]) -> None:
        def call(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            for array in self._arrays(result):
                see(array)
            return result

        with type("Watching", (self.torch.overrides.TorchFunctionMode,), {"__torch_function__": call})():
            self.logits(tokens)

    def _arrays(self, value: Any) -> Iterator[np.ndarray]:
        if isinstance(value, self.torch.Tensor) and value.dtype == self.torch.float32:
            yield value.detach().numpy()
        elif isinstance(value, tuple | list):
            for item in value:
                yield from self._arrays(item)
