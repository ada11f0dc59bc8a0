"""The flags by which `verify`, `bench` and `profile` run a step other than `decode`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from lanec.base.errors import Error
from lanec.base.json_values import parse_object

from .flags import count_option, text_option

if TYPE_CHECKING:
    from lanec.tools.step_calls import StepCalls

Step = Annotated[str | None, text_option("NAME", "The step to run. By default `decode`, or else an encoder's.")]
Rows = Annotated[list[str] | None, text_option("[NAME=]N", "The step's row counts, or one of them. Repeatable.")]
Inputs = Annotated[
    list[str] | None, text_option("NAME=VALUE", "An argument: numbers, or a .npy file. Repeatable.", "--input")
]
Calls = Annotated[int | None, count_option("Calls of the step to run together. By default, a full batch.", 1)]


def step_calls(step: str | None, rows: list[str] | None, inputs: list[str] | None, count: int | None) -> StepCalls:
    from lanec.tools.step_calls import StepCalls

    return StepCalls(step, dict(map(_row_count, rows or ())), dict(map(_input, inputs or ())), count)


def _row_count(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not (number.isascii() and number.strip().isdigit() and len(number) < 12):
        raise Error(f"`--rows {text}` has no count", "give one such as `--rows 128`, or `--rows T=128`")
    return name.strip(), int(number)


def _input(text: str) -> tuple[str, Any]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and name and value):
        raise Error(f"`--input {text}` is not NAME=VALUE", "for example, `--input tokens=1,2,3`, or `--input x=x.npy`")
    if not value.endswith(".npy"):
        listed = f"[{value}]" if "," in value and not value.startswith("[") else value
        return name, parse_object(f'{{"value": {listed}}}'.encode(), f"the value of `--input {name}`")["value"]
    try:
        return name, np.load(os.path.expanduser(value), mmap_mode="r")
    except (OSError, ValueError, EOFError) as fault:
        raise Error(f"cannot read {value} as an array: {fault}", "save it with `numpy.save`") from None
