"""The two engines of a race. Each loads its model and fills its context once, and then runs a trial when asked."""

import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from statistics import median
from typing import NamedTuple

import lanec
from lanec.ir.formats import FORMATS
from lanec.tools.costs import Costs
from lanec.tools.limits import measure_limits
from lanec.tools.workload import Workload

from . import peer
from .common import DECODE, PHASES, PREFILL, run
from .rows import Row

SEARCH_DEPTH = 2048  # the most at which llama.cpp's settings are compared, since each must fill its own context
SEARCH_ROUNDS = 3
FAR_BEHIND = 0.65  # of the best setting's speed; noise alone can cost a trial 30%


class Setting(NamedTuple):
    file: str
    flash_attention: str
    repack: int

    def command(self, threads: int, depth: int) -> list[str]:
        model = ["-m", peer.model_file(self.file), "-fa", self.flash_attention, "--repack", self.repack]
        return [str(x) for x in (peer.tool("llama-bench"), *model, "-t", threads, "-d", depth, "-r", 1, "-o", "jsonl")]


def _speed(line: str) -> float:
    return json.loads(line)["samples_ts"][0]


def _speeds(setting: Setting, phases: Sequence[str], threads: int, depth: int) -> dict[str, float]:
    """A short prompt goes first, to warm up."""
    sizes = "-p", f"32,{PREFILL}" if "prefill" in phases else 32, "-n", DECODE if "decode" in phases else 0
    _, *lines = run(*setting.command(threads, depth), *sizes, "--no-warmup").stdout.splitlines()
    return dict(zip(phases, map(_speed, lines), strict=True))


def best_settings(row: Row, threads: int) -> dict[str, Setting]:
    """For each phase, the setting with the best median over several rounds. One that is far behind leaves early."""
    repacking = (1,) if row.files[0].endswith("f16") else (1, 0)
    settings = [*map(Setting._make, product(row.files, ("on", "off"), repacking))]
    speeds = {phase: {setting: list[float]() for setting in settings} for phase in PHASES}
    for _ in range(SEARCH_ROUNDS):
        for setting in settings:
            if phases := [phase for phase in PHASES if setting in speeds[phase] and len(speeds[phase]) > 1]:
                for phase, speed in _speeds(setting, phases, threads, min(row.depth, SEARCH_DEPTH)).items():
                    speeds[phase][setting].append(speed)
        for phase, found in speeds.items():
            floor = FAR_BEHIND * max(map(median, found.values()))
            speeds[phase] = {setting: some for setting, some in found.items() if max(some) >= floor}
    return {phase: max(found.items(), key=lambda item: median(item[1]))[0] for phase, found in speeds.items()}


@contextmanager
def peer_trials(setting: Setting, phases: Sequence[str], trials: int, threads: int, depth: int) -> Iterator[Iterator]:
    """Each trial's speed, a phase at a time. llama-bench sleeps before a test, and is held there until it is wanted."""
    sizes = {"prefill": ("-p", PREFILL), "decode": ("-n", DECODE)}
    command = [*setting.command(threads, depth), "--delay", "1"]
    for phase, (flag, tokens) in sizes.items():
        command += [flag, ",".join([str(tokens)] * trials) if phase in phases else "0"]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log) as child:

        def speeds() -> Iterator[float]:
            while child.stdout and (line := child.stdout.readline()):
                child.send_signal(signal.SIGSTOP)
                yield _speed(line.decode())
                child.send_signal(signal.SIGCONT)
            log.seek(0)
            sys.exit(f"{log.read()[-4000:]}\nerror: llama-bench ended early")

        try:
            yield speeds()
        finally:
            child.kill()


class Ours:
    """lanec, as `lanec bench` runs it."""

    def __init__(self, row: Row, threads: int) -> None:
        context = row.depth + PREFILL if row.depth else None
        self.lane = lanec.compile(weights=peer.model_file(row.files[0]), target="cpu", threads=threads, context=context)
        self.workload = Workload.warmed(self.lane, PREFILL, DECODE, row.depth)
        costs = Costs.of(self.lane)
        assert costs
        cache = self.workload.start.size if row.depth else 0
        self.work = {"prefill": costs.macs_per_token, "decode": costs.bytes_per_token + cache}
        arithmetic = "int8" if any(FORMATS[name].rounds_inputs for name in costs.formats) else "f32"
        self.limit = {"prefill": arithmetic, "decode": "bandwidth"}

    def speed(self, phase: str) -> float:
        with self.workload.start.fork() as sequence:
            began = time.perf_counter()
            self.workload.run(phase, sequence)
            return self.workload.phases()[phase] / (time.perf_counter() - began)

    def limits(self) -> dict[str, float]:
        return measure_limits(self.lane.threads)

    def close(self) -> None:
        self.lane.close()
