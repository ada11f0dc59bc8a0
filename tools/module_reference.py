"""A user's own `torch.nn.Module`, as the reference for `verify`."""

from __future__ import annotations

import copy
import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np

from lanec.base.errors import Error, Notice
from lanec.base.extras import imported
from lanec.lanes.model.accounting import some_of
from lanec.lanes.model.model import Model
from lanec.weights.names import aliases
from lanec.weights.source import Source

from .divergence import enclosing, row_graph
from .reference import Ends, Hooked
from .user_code import FORMS, build, find, users_code

RESULTS = ("logits", "last_hidden_state")
CALLED = (
    "it is called with token ids `[1, T]`, and gives logits `[1, T, vocab]`: alone, first in a tuple, or as `.logits`"
)


class UserModule(Hooked):
    """It runs a copy, in f32 on the CPU and in `eval` mode, so the user's object stays as it is."""

    def __init__(self, against: object, config: Mapping[str, Any], rename: Mapping[str, str], seed: int) -> None:
        self.torch = torch = imported("torch", "torch", "this comparison")
        self.name = against if isinstance(against, str) else getattr(against, "__name__", type(against).__name__)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            module: Any = find(against) if isinstance(against, str) else against
            if callable(module) and not isinstance(module, torch.nn.Module):
                module = build(module, self.name, config)
        if not isinstance(module, torch.nn.Module):
            raise Error(f"`{self.name}` gives {type(module).__name__}, not a `torch.nn.Module`", FORMS)
        with users_code(f"copying `{self.name}` to the CPU", "give a module that `copy.deepcopy` takes"):
            self.model = copy.deepcopy(module).to("cpu", torch.float32).eval()
        self._rename = rename
        self._tensors = self._renamed_tensors()

    def _renamed(self, name: str, count: int | None = None) -> str:
        """Whole parts between dots are replaced, by the first `count` rules in order."""
        name = f".{name}."
        for old, new in list(self._rename.items())[:count]:
            name = name.replace(f".{old}.", f".{new}." if new else ".")
        return name.strip(".")

    def _renamed_tensors(self) -> dict[str, Any]:
        own = {name: x for name, x in self.model.state_dict(keep_vars=True).items() if self.torch.is_tensor(x)}
        for count, old in enumerate(self._rename):
            if not any(f".{old}." in f".{self._renamed(name, count)}." for name in own):
                raise Error(f"no weight of `{self.name}` has `{old}` in its name", f"it has {some_of(list(own))}")
        renamed = {self._renamed(name): x for name, x in own.items()}
        if len(renamed) < len(own):
            raise Error(
                f"two weights of `{self.name}` are renamed to one name", "rename longer parts, as in `attn.out`"
            )
        return renamed

    def config(self) -> dict[str, Any]:
        """The module's own `config`, if it keeps one."""
        own: Any = getattr(self.model, "config", {})
        if hasattr(own, "to_dict"):
            own = own.to_dict()
        elif dataclasses.is_dataclass(own):
            own = {field.name: getattr(own, field.name) for field in dataclasses.fields(own)}
        entries = own if isinstance(own, Mapping) else getattr(own, "__dict__", {})
        return {key: value for key, value in entries.items() if isinstance(key, str) and "." not in key}

    def weights(self) -> dict[str, np.ndarray]:
        if zeros := [name for name, x in self._tensors.items() if x.ndim > 1 and not x.any()]:
            message = f"a mistake cannot show through these matrices, which are all zeros: {some_of(zeros)}"
            warnings.warn(f"{message}; give trained weights, or `random`", Notice, stacklevel=1)
        return {name: x.detach().numpy() for name, x in self._tensors.items()}

    def pair_with(self, model: Model, fill: bool) -> None:
        """With `fill`, the module takes the model's weights. Under other names, it must have loaded them itself."""
        self._program = model
        if not fill:
            return
        known = {name: source for x, source in model.declared_sources.items() for name in x.sources}
        known |= model.checkpoint.tensors
        filled, read = set[int](), set[str]()
        for name, tensor in self._tensors.items():
            if source := next((known[each] for each in aliases(name) if each in known), None):
                if source.shape != tuple(tensor.shape):
                    message = f"`{name}` is {list(tensor.shape)} in `{self.name}`, and {list(source.shape)} in"
                    raise Error(f"{message} {model.checkpoint.label}", "build the module from this checkpoint's config")
                tensor.detach().copy_(self.torch.tensor(source.values()))
                filled.add(id(tensor))
                read |= source.stored
        rest = {self._renamed(name): x for name, x in self.model.named_parameters() if id(x) not in filled}
        if rest:
            others = {name: _checksum(x.values()) for name, x in model.checkpoint.tensors.items() if name not in read}
            sums = {name: _checksum(x.detach().numpy()) for name, x in rest.items()}
            lacking = [name for name, found in sums.items() if found not in others.values()]
            if lacking and sum(sums.values()) != sum(others.values()):
                hint = "give their names there with `--rename OLD=NEW`, or load them in your own function"
                raise Error(f"{model.checkpoint.label} has no weights for `{self.name}`'s {some_of(lacking)}", hint)

    def forward(self, tokens: list[int]) -> np.ndarray:
        with users_code(f"running `{self.name}`", CALLED), self.torch.no_grad():
            result = self.model(self.torch.tensor([tokens]))
        fields = result if isinstance(result, Mapping) else {key: getattr(result, key, None) for key in RESULTS}
        found: Any = next((fields[key] for key in RESULTS if fields.get(key) is not None), result)
        found = found[0] if isinstance(found, tuple | list) and found else found
        if not self.torch.is_tensor(found):
            raise Error(f"`{self.name}` returns {type(found).__name__}", CALLED)
        if not found.is_floating_point() or found.shape[:-1] not in ((1, len(tokens)), (len(tokens),), (1, 1), (1,)):
            raise Error(f"`{self.name}` returns {found.dtype} {list(found.shape)} for {len(tokens)} tokens", CALLED)
        return found.detach().float().reshape(-1, found.shape[-1]).numpy()

    def logits(self, tokens: list[int]) -> np.ndarray:
        """A module that gives only the last token's runs once for each."""
        if len(rows := self.forward(tokens)) == len(tokens):
            return rows
        return np.concatenate([*(self.forward(tokens[:end]) for end in range(1, len(tokens))), rows])

    def layers(self, tokens: list[int]) -> dict[str, Ends]:
        """A submodule stands for the layer of its name, and for any that reads the weights that it holds."""
        own = super().layers(tokens)
        found = {self._renamed(path): ends for path, ends in own.items()}
        checksum = cache(lambda x: _checksum(x.values() if isinstance(x, Source) else x.detach().numpy()))
        holders = defaultdict[int, list[Ends]](list)
        for path, ends in own.items():
            holders[sum(map(checksum, self.model.get_submodule(path).parameters()))].append(ends)
        for path, sources in _weights_by_layer(self._program).items():
            if alike := holders.get(sum(map(checksum, sources))):
                found[path] = Ends(*([x for part in parts for x in part] for parts in zip(*alike, strict=True)))
        return found


def _weights_by_layer(model: Model) -> dict[str, set[Source]]:
    found = defaultdict[str, set[Source]](set)
    for op in row_graph(model).ops:
        for source in filter(None, map(model.declared_sources.get, op.inputs)):
            for path in enclosing(op.origin.path):
                found[path].add(source)
    return found


def _checksum(values: np.ndarray) -> int:
    """The sum of the bits. It stays the same when weights are transposed, cut or joined."""
    return int(np.ascontiguousarray(values, np.float32).view(np.uint32).sum(dtype=np.uint64))
