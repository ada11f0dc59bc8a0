"""Running commands, and keeping results."""

import argparse
import json
import os
import platform
import re
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import Any

RESULTS = Path(__file__).with_name("results.json")
LANEC = Path(sys.executable).with_name("lanec")
PREFILL, DECODE = 512, 64  # tokens
PHASES = ("prefill", "decode")

Record = dict[str, Any]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [str(word) for word in command]
    try:
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    except OSError as fault:
        sys.exit(f"error: cannot run {words[0]}: {fault}")
    if done.returncode:
        sys.exit(f"{done.stdout[-2000:]}{done.stderr[-4000:]}\nerror: this failed: {shlex.join(words)}")
    return done


def lanec(*arguments: object) -> Record:
    return json.loads(run(LANEC, *arguments, "--json").stdout)


def ratios(ours: list[float], theirs: list[float]) -> Record:
    """Each trial is held against its neighbour in time, so that a drift in the machine's speed cancels."""
    each = [a / b for a, b in zip(ours, theirs, strict=True)]
    return {"ratio": median(each), "lowest": min(each), "highest": max(each)}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def options(description: str | None, trials: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    parser.add_argument("--threads", type=positive, default=cores, help="default: %(default)s")
    if trials:
        parser.add_argument("--trials", type=positive, default=trials, help="default: %(default)s")
    return parser


def chosen(parser: argparse.ArgumentParser, asked: list[str], known: list[str]) -> list[str]:
    for name in asked:
        if name not in known:
            parser.error(f"`{name}` is not one of: {', '.join(known)}")
    return asked or known


def cpu_name() -> str:
    if sys.platform == "darwin":
        return run("sysctl", "-n", "machdep.cpu.brand_string").stdout.strip()
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def load_results() -> dict[str, dict[str, Record]]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def save_result(section: str, key: str, record: Record, threads: int) -> None:
    """Replaces one record and keeps the others, so a long run can be done in parts."""
    results = load_results()
    rounded = json.loads(json.dumps(record), parse_float=lambda text: float(f"{float(text):.6g}"))
    results.setdefault(section, {})[key] = {**rounded, "cpu": cpu_name(), "threads": threads}
    RESULTS.write_text(json.dumps(results, indent=1) + "\n")
