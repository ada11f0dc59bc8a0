"""What is raced."""

import os
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

from lanec.codegen.cpu.toolchain import host_instruction_sets

from .common import say

CHECKPOINTS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


class Row(NamedTuple):
    title: str
    files: tuple[str, ...]  # lanec runs the first; llama.cpp runs whichever it is fastest on
    isa: str = ""  # for LANEC_ISA; such a row is not lanec's default
    depth: int = 0  # tokens in the context before each phase


ROWS = {  # trained models
    "smollm2-16bit": Row("SmolLM2-135M, 16 bits", ("smollm2-bf16", "smollm2-f16")),
    "smollm2-bf16-dot": Row("SmolLM2-135M, 16 bits, `avx512bf16`", ("smollm2-bf16",), "avx512bf16"),
    "smollm2-q8_0": Row("SmolLM2-135M, Q8_0", ("smollm2-q8_0",)),
    "smollm2-q4_0": Row("SmolLM2-135M, Q4_0", ("smollm2-q4_0",)),
    "smollm2-q4_k_m": Row("SmolLM2-135M, Q4_K_M", ("smollm2-q4_k_m",)),
    "granite-q8_0": Row("Granite 1B-A400M, Q8_0", ("granite-q8_0",)),
    "granite-q4_k_m": Row("Granite 1B-A400M, Q4_K_M", ("granite-q4_k_m",)),
}
RACED = ROWS | {
    "qwen3_4b-q4_k_m": Row("Qwen3-4B's shapes, Q4_K_M", ("qwen3_4b_36_layers-q4_k_m",)),
    "smollm2-deep": Row("SmolLM2-135M, Q8_0 at 16,384", ("smollm2-q8_0",), depth=16384),
}


def each_runnable(names: list[str]) -> Iterator[str]:
    """The rows that this CPU can run. While one is in hand, LANEC_ISA is as it asks."""
    for name in names:
        if (isa := RACED[name].isa) and isa not in (own.name for own in host_instruction_sets()):
            say(f"{RACED[name].title}: skipped, since this CPU cannot run it")
            continue
        with mock.patch.dict(os.environ, {"LANEC_ISA": isa} if isa else {}):
            yield name
