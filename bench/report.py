"""Rewrites docs/speed.svg, and the tables in docs/, from bench/results.json."""

import re
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

from .common import load_results
from .race import races
from .rows import RACED
from .tables import Results, method

DOCS = Path(__file__).parent.parent / "docs"
MARKED = re.compile(r"(<!-- (\w+) -->).*?(<!-- /\2 -->)", re.DOTALL)
MODULES = {"perplexity": "quality", "throughput": "serving", "soak": "serving"}  # else the same name


def maker(name: str) -> Callable[[Results], str]:
    return getattr(import_module(f".{MODULES.get(name, name)}", __package__), f"{name}_table")


def fill(page: str, results: Results) -> str:
    """What `NAME_table` gives goes between `<!-- NAME -->` and `<!-- /NAME -->`."""
    return MARKED.sub(lambda found: f"{found[1]}\n{maker(found[2])(results)}\n{found[3]}", page)


def main() -> None:
    results = load_results()
    if records := [record for record in races(results) if not RACED[record["row"]].isa]:
        from .chart import draw  # only the chart needs the `bench` group

        draw(records, method(records), DOCS / "speed.svg")
    for page in DOCS.glob("*.md"):
        page.write_text(fill(page.read_text(encoding="utf-8"), results), encoding="utf-8")


if __name__ == "__main__":
    main()
