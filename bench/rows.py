"""What is raced."""

from typing import NamedTuple

CHECKPOINTS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


class Row(NamedTuple):
    title: str
    files: tuple[str, ...]  # lanec runs the first; llama.cpp runs whichever it is fastest on
    arithmetic: str  # which of the machine's multiply-add rates bounds prefill


ROWS = {
    "smollm2-16bit": Row("SmolLM2-135M, 16 bits", ("smollm2-bf16", "smollm2-f16"), "f32"),
    "smollm2-q8_0": Row("SmolLM2-135M, Q8_0", ("smollm2-q8_0",), "int8"),
    "smollm2-q4_0": Row("SmolLM2-135M, Q4_0", ("smollm2-q4_0",), "int8"),
    "smollm2-q4_k_m": Row("SmolLM2-135M, Q4_K_M", ("smollm2-q4_k_m",), "int8"),
    "granite-q8_0": Row("Granite 1B-A400M, Q8_0", ("granite-q8_0",), "int8"),
    "granite-q4_k_m": Row("Granite 1B-A400M, Q4_K_M", ("granite-q4_k_m",), "int8"),
}
