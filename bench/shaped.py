"""Races lanec against llama.cpp at Qwen3-4B's shapes, on files of random blocks. Run it on an idle machine."""

import os

import gguf

from lanec.base.cache import cache_folder
from lanec.ir.formats import FORMATS

from . import peer
from .common import DECODE, LANEC, PHASES, PREFILL, chosen, options, positive, save_result
from .race import race
from .rows import Row
from .shaped_files import LAYERS
from .startup import first_token
from .tables import Results, method, spread, table

DEFAULT = ["iq4_xs", "q3_k"]
KNOWN = ["q4_k_m", *(name for name in FORMATS if name.upper() in gguf.GGMLQuantizationType.__members__)]


def peak_memory(name: str, threads: int) -> int:
    """Resident bytes, over a prefill and decoding. A first run builds the kernels and packs the weights."""
    command = [
        str(x) for x in (LANEC, "bench", "--weights", peer.model_file(name), "--threads", threads, "--repeat", 1)
    ]
    for prefill, decode in ((1, 1), (PREFILL, DECODE)):
        _, peak = first_token([*command, f"--prefill={prefill}", f"--decode={decode}"], os.fspath(cache_folder()))
    return peak


def shaped_table(results: Results) -> str:
    records = results.get("shaped", {})
    rows = [
        [name.upper(), str(r["layers"]), phase, f"{x['lanec']:.1f}", f"{x['peer']:.1f}", spread(x), f"{x['used']:.0%}"]
        for phase in PHASES
        for name, r in records.items()
        for x in [r[phase]]
    ]
    header = ["Format", "Layers", "Phase", "lanec", "llama.cpp", "Ratio (range)", "Of the machine's limit"]
    return table(header, rows, f"Tokens a second. {method(list(records.values()))}")


def main() -> None:
    parser = options(__doc__, trials=5)
    parser.add_argument("formats", nargs="*", help=f"default: {' '.join(DEFAULT)}")
    parser.add_argument("--layers", type=positive, default=9, help=f"of {LAYERS}; default: %(default)s")
    parser.add_argument("--memory", action="store_true", help="only compare peak memory with the file's size")
    arguments = parser.parse_args()
    for format in chosen(parser, arguments.formats or DEFAULT, KNOWN):
        name, title = f"qwen3_4b_{arguments.layers}_layers-{format}", f"{format.upper()}, {arguments.layers} layers"
        if arguments.memory:
            peak, size = peak_memory(name, arguments.threads), peer.model_file(name).stat().st_size
            print(f"{title}: {peak / 1e6:,.0f} MB at the peak, {peak / size:.3f}x the file's {size / 1e6:,.0f} MB")
            continue
        record = race(Row(title, (name,)), arguments.trials, arguments.threads)
        save_result("shaped", format, {"layers": arguments.layers, **record}, arguments.threads)


if __name__ == "__main__":
    main()
