"""What bench/gpu found, as Markdown."""

from .common import Record
from .gpu_shapes import BATCHES

GOALS = "Goals on an H100: under 970 µs a token for 1b in bf16, 60% of the bandwidth in q4_k, and 70% of cuBLAS."
HEADER = [
    *("Lane", "Decode, µs a token", "GB/s", "Of the data sheet", "Of a copy", "To torch.compile"),
    *("Prefill, tokens/s", "TFLOP/s", "Of cuBLAS", *(f"Batch of {batch}, tokens/s" for batch in BATCHES)),
]


def _cell(form: str, value: float | None, whole: float | None = 1) -> str:
    return form.format(value / whole) if value and whole else ""


def _row(name: str, ours: Record, theirs: Record) -> list[str]:
    decode, prefill = ours.get("decode", 0), ours.get("prefill", 0)
    read, flops = decode * ours.get("bytes_per_token", 0), prefill * ours.get("flops_per_token", 0)
    return [
        name,
        _cell("{:,.0f}", 1e6, decode),
        _cell("{:,.0f}", read, 1e9),
        _cell("{:.0%}", read, ours.get("bandwidth")),
        _cell("{:.0%}", read, theirs.get("copy")),
        _cell("{:.2f}×", decode, theirs.get("decode")),
        _cell("{:,.0f}", prefill),
        _cell("{:,.0f}", flops, 1e12),
        _cell("{:.0%}", flops, theirs.get("cublas")),
        *(_cell("{:,.0f}", ours.get(f"batch_{batch}")) for batch in BATCHES),
    ]


def summary(results: dict[str, Record]) -> str:
    """A cell is empty where a job did not get that far. The baselines are in bf16."""
    lines = [f"- {name} {record['outcome']}" for name, record in results.items()]
    lanes = {name.removeprefix("lanec-"): record for name, record in results.items() if name.startswith("lanec-")}
    rows = [_row(name, record, results.get(f"torch-{name.partition('-')[0]}", {})) for name, record in lanes.items()]
    if rows:
        lines += ["", *(f"| {' | '.join(row)} |" for row in (HEADER, ["---"] * len(HEADER), *rows)), "", GOALS]
    return "\n".join(lines)
