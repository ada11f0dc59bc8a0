"""Another implementation of a model, to hold a program against, in f32 on the CPU."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from lanec.base.errors import Error, Notice
from lanec.base.extras import imported
from lanec.lanes.model.model import Model
from lanec.lanes.model.pooled_decoder import HEADLESS, is_classifier
from lanec.weights.checkpoint import Checkpoint

SHOWN_MISSING = 4
Gives = Literal["logits", "states", "scores"]  # the last is a classifier's, beside its hidden states


class Ends(NamedTuple):
    """What a layer took and gave, for all tokens at once."""

    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


class Reference(Protocol):
    name: str

    def logits(self, tokens: list[int]) -> np.ndarray:
        """A row for each token: its logits, or its last hidden state if the model has no head."""

    def scores(self, tokens: list[int]) -> np.ndarray | None:
        """A classifier's logits, if it is one."""

    def layers(self, tokens: list[int]) -> Mapping[str, Ends]:
        """What each layer took and gave, by its path."""

    def watch(self, tokens: list[int], see: Callable[[np.ndarray], None]) -> None:
        """Shows each value that is computed, in any layout."""


def what_to_compare(model: Model, config: Mapping[str, Any]) -> Gives:
    """`config` is the reference's."""
    if "decode" in model.graphs:
        return "states" if model.lifted.variables.get(HEADLESS) else "logits"
    return "scores" if "score" in model.graphs and is_classifier(config) else "states"


class Hooked(ABC):
    """A reference that is a torch module."""

    torch: Any
    model: Any

    @abstractmethod
    def forward(self, tokens: list[int]) -> object:
        """Runs the module once."""

    def scores(self, tokens: list[int]) -> np.ndarray | None:
        return None

    def layers(self, tokens: list[int]) -> dict[str, Ends]:
        found: dict[str, Ends] = {}
        calls = Counter[str]()
        paths = {module: path for path, module in self.model.named_modules()}

        # Copies, taken at once: a module may change its input in place, and the next one its output.
        def entering(module: Any, arguments: Any, keywords: Any) -> None:
            ends = found.setdefault(paths[module], Ends([], []))
            calls[paths[module]] += 1
            ends.inputs.extend(x.copy() for x in self._arrays([*arguments, *keywords.values()]))

        def leaving(module: Any, _: Any, result: Any) -> None:
            found[paths[module]].outputs.extend(x.copy() for x in self._arrays(result))

        with ExitStack() as hooks:
            for module in paths:
                hooks.enter_context(module.register_forward_pre_hook(entering, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(leaving))
            self.forward(tokens)
        for path, (inputs, outputs) in found.items():
            if calls[path] == len(tokens) > 1:  # in a loop over time
                found[path] = Ends(_stacked(inputs, len(tokens)), _stacked(outputs, len(tokens)))
        return found

    def watch(self, tokens: list[int], see: Callable[[np.ndarray], None]) -> None:
        def call(_: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = function(*args, **(kwargs or {}))
            for array in self._arrays(result):
                see(array)
            return result

        with type("Watching", (self.torch.overrides.TorchFunctionMode,), {"__torch_function__": call})():
            self.forward(tokens)

    def _arrays(self, value: Any) -> Iterator[np.ndarray]:
        if isinstance(value, self.torch.Tensor) and value.dtype == self.torch.float32:
            yield value.detach().numpy()
        elif isinstance(value, tuple | list):
            for item in value:
                yield from self._arrays(item)


def _stacked(arrays: list[np.ndarray], calls: int) -> list[np.ndarray]:
    """The arrays of all calls, and each of a call's arrays stacked with its like in the others."""
    each = len(arrays) // calls
    alike = (arrays[at::each] for at in range(each))
    return [*arrays, *(np.stack(some) for some in alike if len({x.shape for x in some}) == 1)]


class Transformers(Hooked):
    """transformers as the reference. It reads only safetensors, and runs no code from the checkpoint."""

    name = "transformers"

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any], gives: Gives = "logits") -> None:
        self.gives = gives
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
        classes = {"states": "AutoModel", "scores": "AutoModelForSequenceClassification"}
        usual = "AutoModelForImageTextToText" if "text_config" in config else "AutoModelForCausalLM"
        try:
            self.model, report = getattr(transformers, classes.get(gives, usual)).from_pretrained(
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
        if missing := sorted(key for key in report["missing_keys"] if gives != "states" or "pooler" not in key):
            some = ", ".join(missing[:SHOWN_MISSING]) + ", …" * (len(missing) > SHOWN_MISSING)
            warnings.warn(f"transformers found no {some}, and uses random values", Notice, stacklevel=2)

    def logits(self, tokens: list[int]) -> np.ndarray:
        if self.gives == "logits":
            return self._output(self.model, tokens).logits[0].numpy()
        return self._output(self.model.base_model, tokens).last_hidden_state[0].numpy()

    forward = logits

    def scores(self, tokens: list[int]) -> np.ndarray | None:
        return self._output(self.model, tokens).logits[0].numpy() if self.gives == "scores" else None

    def _output(self, model: Any, tokens: list[int]) -> Any:
        try:
            with self.torch.no_grad():
                return model(self.torch.tensor([tokens]), use_cache=False)
        except (RuntimeError, IndexError) as error:
            raise Error(f"transformers cannot run these tokens: {error}", "give fewer, or lower ids") from None
