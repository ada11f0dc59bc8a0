"""Tests and measures CUDA lanes on a real GPU, offline, in under ten minutes.

    bench/gpu gather    beforehand, with a network: fetches the wheels that a PyTorch machine lacks
    bench/gpu           on the GPU's machine: the tests, the speeds, the baselines and compute-sanitizer
    bench/gpu speed     only some of those

It needs Python with torch, transformers, pytest and NVRTC 13, and installs nothing.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
import zipfile
from contextlib import closing, suppress
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from .common import Record, chosen, run, say
from .gpu_report import summary

ROOT = Path(__file__).parents[1]
WHEELS = ROOT / "build" / "gpu-wheels"
GATHERED = ("cffi", "execnet", "gguf", "lark", "ml-dtypes", "platformdirs", "pycparser", "pytest-xdist")
# They go together: each release of cuda-core needs newer bindings than torch may have brought.
CUDA = ("cuda-core", "cuda-bindings", "cuda-pathfinder")
PARTS = ["tests", "speed", "baselines", "sanitizer"]
LANES = [("1b", "bf16"), ("8b", "q4_k"), ("1b", "q4_k"), ("8b", "bf16"), ("1b", "q8_0")]  # the last may find no time
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
TESTS = ["tests/codegen/cuda", "tests/lanes/cuda", "tests/lanes/engine/test_on_cuda.py"]
TESTS += ["tests/lanes/tasks/test_encoders_on_cuda.py"]
TESTS += ["--dist=worksteal"]  # by test: one file has half of them
TESTS += ["--ignore=tests/codegen/cuda/test_builds.py", "--ignore=tests/lanes/cuda/test_gpu_bench.py"]  # need no GPU
SANITIZED = ["tests/codegen/cuda", "-k", "(test_models and transformers and llama) or (mixed_passes and grouped)"]


def locked(name: str) -> str:
    return next(x["version"] for x in tomllib.loads((ROOT / "uv.lock").read_text())["package"] if x["name"] == name)


def gather(python: str) -> None:
    """The locked versions, for Linux on x86-64."""
    pip = [sys.executable, "-m", "pip"] if find_spec("pip") else ["uv", "tool", "run", "pip"]
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("2014", "_2_17", "_2_27", "_2_28")]
    shutil.rmtree(WHEELS, ignore_errors=True)
    only = ["--no-deps", "--only-binary=:all:", f"--python-version={python}", *platforms]
    run(*pip, "download", *only, "-d", WHEELS, *(f"{name}=={locked(name)}" for name in (*GATHERED, *CUDA)))
    size = sum(path.stat().st_size for path in WHEELS.iterdir())
    say(f"Take {WHEELS.relative_to(ROOT)} ({size / 1e6:.1f} MB) along with the checkout")


def lay_out_site(site: Path) -> None:
    """A folder to work in, with the checkout's code, and the wheels that this Python lacks."""
    for name in ("lanec", "bench", "examples", "tests", "pyproject.toml"):
        (site / name).symlink_to(ROOT / name)
    missing = [name for name in GATHERED if not find_spec(name.removeprefix("pytest-").replace("-", "_"))]
    if locked("cuda-core") not in [x.version for x in distributions(name="cuda-core")]:
        missing += CUDA
    for name in missing:
        if not (wheel := next(WHEELS.glob(f"{name.replace('-', '_')}-*.whl"), None)):
            sys.exit(f"error: {name} is missing; run `bench/gpu gather` where there is a network, and bring {WHEELS}")
        zipfile.ZipFile(wheel).extractall(site)


class Job:
    """A process group that works in `site`, where its output waits in a file."""

    def __init__(self, name: str, command: list[str], site: Path) -> None:
        self.name, self._output = name, site / f"{name}.out"
        path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
        with self._output.open("w") as output:
            self.process = subprocess.Popen(
                command,
                cwd=site,
                env=os.environ | {"PYTHONPATH": path},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def await_line(self, line: str, deadline: float) -> None:
        while self.process.poll() is None and time.monotonic() < deadline and line not in self.lines():
            time.sleep(0.2)

    def lines(self) -> list[str]:
        return self._output.read_text(errors="replace").splitlines()

    def stop(self) -> None:
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def finish(self, deadline: float) -> Record:
        """Closes its input, which starts a waiting job. Gives its outcome, and the JSON lines it wrote."""
        try:
            self.process.communicate(timeout=max(0.1, deadline - time.monotonic()))
            outcome = "failed" if self.process.returncode else "passed"
        except subprocess.TimeoutExpired:
            self.stop()
            outcome = "ran out of time"
        record = {"outcome": outcome}
        for line in self.lines():
            with suppress(ValueError):  # a line that was cut short, or a test's own output
                record |= json.loads(line) if line.startswith('{"') else {}
        return record


class Check:
    """It writes gpu.log and results.json in `out` as each job ends."""

    def __init__(self, site: Path, out: Path, seconds: float) -> None:
        self.site, self.out, self.seconds, self.end = site, out, seconds, time.monotonic() + seconds
        self.jobs: list[Job] = []
        self.results: dict[str, Record] = {}
        (out / "gpu.log").write_text("")

    def start(self, name: str, *command: str) -> Job:
        self.jobs.append(Job(name, list(command), self.site))
        return self.jobs[-1]

    def deadline(self, share: float) -> float:
        return min(self.end, time.monotonic() + share * self.seconds)

    def finish(self, job: Job, deadline: float) -> None:
        self.record(job.name, job.finish(deadline), job.lines())

    def record(self, name: str, record: Record, lines: list[str]) -> None:
        self.results[name], heading = record, f"== {name} {record['outcome']}"
        say("\n".join([heading, *lines[-1 if record["outcome"] == "passed" else -25 :]]))
        with (self.out / "gpu.log").open("a") as log:
            print(heading, *lines, sep="\n", file=log)
        (self.out / "results.json").write_text(json.dumps(self.results, indent=1) + "\n")

    def close(self) -> None:
        for job in self.jobs:
            if job.name not in self.results:
                self.finish(job, 0)

    def run(self, parts: list[str], lanes: list[tuple[str, str]]) -> None:
        """Lanes are built while the tests run, and everything is timed alone."""
        module, built_by = (sys.executable, "-m"), self.deadline(0.45)
        self.finish(self.start("device", *module, "bench.gpu_speed", "--describe"), self.end)
        if self.results["device"]["outcome"] != "passed":
            return
        lanes_asked = lanes if "speed" in parts else []
        waiting = [self.start(f"lanec-{x}-{y}", *module, "bench.gpu_speed", x, y, "--wait") for x, y in lanes_asked]
        if "tests" in parts:
            workers = max(1, min(12, (os.cpu_count() or 1) - len(waiting)))
            self.finish(self.start("tests", *PYTEST, *TESTS, f"-n{workers}"), self.deadline(0.3))
        for job in waiting:
            job.await_line("ready", built_by)
        for job in waiting:
            self.finish(job, self.deadline(0.08))
        baselines = list(dict.fromkeys(shape for shape, _ in lanes)) if "baselines" in parts else []
        for shape in baselines[:1]:
            self.finish(self.start(f"torch-{shape}", *module, "bench.gpu_torch", shape), self.deadline(0.25))
        if "sanitizer" in parts:
            self.sanitize()
        for shape in baselines[1:]:
            self.finish(self.start(f"torch-{shape}", *module, "bench.gpu_torch", shape), self.end)

    def sanitize(self) -> None:
        if not (program := shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")):
            self.record("sanitizer", {"outcome": "is not installed"}, [])
            return
        # The bindings probe for entry points that a driver may lack, and one test runs out of memory on purpose.
        options, deadline = ("--error-exitcode=1", "--report-api-errors=no"), self.deadline(0.17)
        tools = ("memcheck", "racecheck", "synccheck")
        for job in [self.start(tool, program, f"--tool={tool}", *options, *PYTEST, *SANITIZED) for tool in tools]:
            self.finish(job, deadline)


def main() -> None:
    parser = argparse.ArgumentParser("bench/gpu", None, __doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"gather, or some of: {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu", help="for gpu.log and results.json")
    parser.add_argument("--seconds", type=float, default=560, help="the limit of it all; default: %(default)s")
    parser.add_argument("--lane", action="append", metavar="SHAPE:FORMAT", help="such as 1b:q4_k; may be repeated")
    parser.add_argument("--python", default="3.12", help="the version that `gather` fetches for; default: %(default)s")
    arguments = parser.parse_args()
    if arguments.parts == ["gather"]:
        return gather(arguments.python)
    parts = chosen(parser, arguments.parts, PARTS)
    lanes = [(shape, format or "bf16") for shape, _, format in (x.partition(":") for x in arguments.lane or ())]
    arguments.out.mkdir(parents=True, exist_ok=True)
    os.environ.update(LANEC_TEST_GPU="1", PYTHONUNBUFFERED="1", HF_HUB_OFFLINE="1")
    os.environ["LANEC_CACHE"] = os.path.abspath(os.environ.get("LANEC_CACHE") or ROOT / "build" / "gpu-cache")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: terminated"))  # the jobs must not outlive this
    with tempfile.TemporaryDirectory() as site, closing(Check(Path(site), arguments.out, arguments.seconds)) as check:
        lay_out_site(check.site)
        check.run(parts, lanes or LANES)
    print(summary(check.results))
    sys.exit(any(record["outcome"] != "passed" for record in check.results.values()))


if __name__ == "__main__":
    main()
