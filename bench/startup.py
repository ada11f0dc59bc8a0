"""The time from starting `lanec run` to its first token, and its peak memory, with a cold and a warm build cache."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from . import peer
from .common import LANEC, Record, options, save_result
from .rows import CHECKPOINTS
from .tables import Results, method, table

PROMPT = "Why is the sky blue?"


def first_token(command: list[str], cache: str) -> tuple[float, int]:
    """Seconds to the first byte of output, and the peak resident bytes of the process or of its largest child."""
    environment = {**os.environ, "LANEC_CACHE": cache}
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, env=environment) as process:
            assert process.stdout is not None
            first = process.stdout.read(1)
            seconds = time.perf_counter() - began
            process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
        if status or not first:
            log.seek(0)
            sys.exit(f"{log.read()}\nerror: `lanec run` failed, or printed nothing")
    return seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def startup_table(results: Results) -> str:
    records = results.get("startup", {})
    rows = [[kind, f"{x['seconds']:.2f} s", f"{x['bytes'] / 1e6:.0f} MB"] for kind, x in records.items()]
    note = f"{method(list(records.values()))} Memory is the highest of the trials."
    return table(["Build cache", "To the first token", "Peak memory"], rows, note)


def main() -> None:
    arguments = options(__doc__, trials=3).parse_args()
    peer.checkpoint("smollm2")
    command = [str(LANEC), "run", "decode.step", "--weights", CHECKPOINTS["smollm2"], "--prompt", PROMPT, "-n", "1"]
    command += ["--threads", str(arguments.threads)]
    starts: dict[str, list[tuple[float, int]]] = {"cold": [], "warm": []}
    for _ in range(arguments.trials):
        # Not in /tmp, which may be memory rather than the disk that a user's cache is on.
        peer.HOME.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=peer.HOME) as cache:
            starts["cold"].append(first_token(command, cache))
            starts["warm"].append(first_token(command, cache))
    for kind, trials in starts.items():
        record: Record = {
            "trials": arguments.trials,
            "seconds": median(seconds for seconds, _ in trials),
            "bytes": max(peak for _, peak in trials),
        }
        print(f"{kind}: {record['seconds']:.2f} s, {record['bytes'] / 1e6:.0f} MB")
        save_result("startup", kind, record, arguments.threads)


if __name__ == "__main__":
    main()
