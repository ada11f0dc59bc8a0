"""Races convolution and pooling against PyTorch, in the faster of its two layouts. Run it on an idle machine."""

import argparse
import tempfile
import timeit
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import lanec

from .against_torch import race, torch_options
from .common import chosen

CALLS = 10  # in a trial


class Layer(NamedTuple):
    function: str
    x: tuple[int, ...]  # with one axis before the channels, that axis is a row count
    weight: tuple[int, ...] | int  # or the size of a pool's window
    options: dict[str, int]


LAYERS = {
    "audio": Layer("conv1d", (1600, 512), (512, 512, 3), {"stride": 2}),
    "grouped": Layer("conv1d", (250, 768), (768, 48, 128), {"padding": 64, "groups": 16}),
    "depthwise-31": Layer("conv1d", (1000, 512), (512, 1, 31), {"padding": 15, "groups": 512}),
    "stem": Layer("conv2d", (224, 224, 3), (64, 3, 7, 7), {"stride": 2, "padding": 3}),
    "3x3": Layer("conv2d", (56, 56, 64), (64, 64, 3, 3), {"padding": 1}),
    "3x3-deep": Layer("conv2d", (14, 14, 256), (256, 256, 3, 3), {"padding": 1}),
    "3x3-grouped": Layer("conv2d", (56, 56, 128), (128, 4, 3, 3), {"padding": 1, "groups": 32}),
    "depthwise-3x3": Layer("conv2d", (56, 56, 144), (144, 1, 3, 3), {"padding": 1, "groups": 144}),
    "depthwise-7x7": Layer("conv2d", (56, 56, 96), (96, 1, 7, 7), {"padding": 3, "groups": 96}),
    "max-pool": Layer("max_pool2d", (112, 112, 64), 3, {"stride": 2, "padding": 1}),
    "average-pool": Layer("avg_pool2d", (56, 56, 128), 2, {}),
}


def program_for(layer: Layer) -> str:
    shape = ["T", layer.x[1]] if len(layer.x) == 2 else layer.x
    declared, second = ("", layer.weight) if isinstance(layer.weight, int) else (f"tensor w{list(layer.weight)}", "w")
    options = "".join(f", {key} = {value}" for key, value in layer.options.items())
    body = f"return {layer.function}(x, {second}{options})"
    return f"{declared}\nstep run(x[{', '.join(map(str, shape))}]: f32) {{ {body} }}"


def cells(layer: Layer, arguments: argparse.Namespace) -> list[str]:
    random = np.random.default_rng(0)
    x, weights = random.standard_normal(layer.x, np.float32), {}
    second: Any = layer.weight
    if not isinstance(layer.weight, int):
        weights["w"] = random.standard_normal(layer.weight, np.float32) / np.float32(np.prod(layer.weight[1:]) ** 0.5)
        second = torch.from_numpy(weights["w"])
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "layer.step")).write_text(program_for(layer))
        lane = lanec.compile(path, weights=weights or "random", target="cpu", threads=arguments.threads)
    ours, image = partial(lane.sequence().call, "run", x), torch.from_numpy(x).movedim(-1, 0)[None]
    function = partial(getattr(torch.nn.functional, layer.function), **layer.options)
    layouts = [partial(function, laid, second) for laid in (image, image.contiguous())]
    theirs = min(layouts, key=lambda run: min(timeit.repeat(run, number=1)))
    np.testing.assert_allclose(ours(), theirs()[0].movedim(0, -1), rtol=0, atol=1e-4)
    return race(ours, theirs, arguments, CALLS)


def main() -> None:
    parser = torch_options(__doc__)
    parser.add_argument("rows", nargs="*", help=f"default: {' '.join(LAYERS)}")
    arguments = parser.parse_args()
    print("layer, lanec, PyTorch, speed ratio (range)")
    for row in chosen(parser, arguments.rows, list(LAYERS)):
        print(row, *cells(LAYERS[row], arguments), sep="  ", flush=True)


if __name__ == "__main__":
    main()
