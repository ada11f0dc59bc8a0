"""Reads a cubin's machine code, as NVIDIA's disassembler prints it, and finds each kernel's inner loop."""

import re
from importlib.metadata import files
from pathlib import Path
from typing import NamedTuple

from .common import run

# The instructions that multiply, with the weights that one thread gives to each. A is the weights' operand.
TENSOR = {"HMMA": 8, "IMMA": 16}
SCALAR = {"IDP": 4, "FFMA": 0}  # unpacking a weight takes an FFMA too, so those cannot be counted
LINE = re.compile(r"\s*/\*[0-9a-f]+\*/\s+(?:@!?\w+\s+)?([A-Z]\w*)(\S*) ?(.*?)\s*;")


class Instruction(NamedTuple):
    opcode: str
    modifiers: str
    operands: list[str]


class Loop(NamedTuple):
    """One iteration, with every branch inside it counted as if it ran."""

    instructions: int
    mma: int
    weights: int  # that one thread multiplies, if it has one row of inputs or uses tensor cores


def inner_loops(cubin: Path) -> dict[str, Loop]:
    """For each kernel that has a loop that multiplies."""
    tool = next(file for file in files("nvidia-cuda-nvdisasm") or () if file.name == "nvdisasm")
    parts = re.split(r"^\.text\.(\w+):$", run(tool.locate(), "--print-code", cubin).stdout, flags=re.M)
    found = {name: inner_loop(text) for name, text in zip(parts[1::2], parts[2::2], strict=True)}
    return {name: loop for name, loop in found.items() if loop}


def inner_loop(text: str) -> Loop | None:
    """Of the loops that have the kernel's widest kind of multiply, and no such loop inside, the one with the most."""
    code, labels, loops = list[Instruction](), dict[str, int](), dict[int, int]()
    for line in text.splitlines():
        if label := re.fullmatch(r"(\.L\w+):", line):
            labels[label[1]] = len(code)
        elif found := LINE.match(line):
            code.append(Instruction(found[1], found[2], [x.removesuffix(".reuse") for x in found[3].split(", ")]))
            if found[1] == "BRA" and (target := re.search(r"\.L\w+", found[3])) and target[0] in labels:
                loops[labels[target[0]]] = len(code)
    for opcode in (*TENSOR, *SCALAR):
        counts = {span: n for span in loops.items() if (n := sum(x.opcode == opcode for x in code[slice(*span)]))}
        if opcode in SCALAR:  # a prologue multiplies too, but streams no weights
            counts = {span: n for span, n in counts.items() if any(map(_streams, code[slice(*span)]))}
        inner = [(a, b) for a, b in counts if not any(a <= c and d <= b and (c, d) != (a, b) for c, d in counts)]
        if inner:
            body = code[slice(*max(inner, key=counts.__getitem__))]
            return Loop(len(body), sum(x.opcode in TENSOR for x in body), _weights(body, opcode))
    return None


def _streams(x: Instruction) -> bool:
    return x.opcode in ("LDG", "LDGSTS") and ".128" in x.modifiers


def _weights(body: list[Instruction], opcode: str) -> int:
    if opcode in SCALAR:  # a dot product with a constant sums inputs, and multiplies no weight
        multiplies = (x for x in body if x.opcode == opcode and all(re.match(r"-?R\d", y) for y in x.operands[1:3]))
        return SCALAR[opcode] * sum(1 for _ in multiplies)
    fragments, used = 0, set[int]()  # a fragment counts again only once its first register has been written again
    for at, x in enumerate(body * 2):
        if x.opcode == opcode:
            fragments += at >= len(body) and _register(x.operands[1]) not in used
            used.add(_register(x.operands[1]))
        elif re.fullmatch(r"R\d+", x.operands[0]):
            width = 4 if re.search(r"\.128|\.4$", x.modifiers) else 2 if re.search(r"\.64|\.2$", x.modifiers) else 1
            used -= set(range(_register(x.operands[0]), _register(x.operands[0]) + width))
    return TENSOR[opcode] * fragments


def _register(operand: str) -> int:
    return int(re.split(r"\D", operand.removeprefix("R"))[0] or -1)
