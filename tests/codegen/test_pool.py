"""The CPU's thread pool on made-up waves: see `native/pool_checks.c`."""

import os
import subprocess

import pytest
from driven import SUPPORT
from machines import sanitised

from lanec.codegen.cpu.toolchain import Toolchain


def checks(folder, *flags):
    Toolchain.for_host().build((SUPPORT / "pool_checks.c").read_text(), folder / "checks", ("-pthread", *flags))

    def run(*words):
        done = subprocess.run([folder / "checks", *map(str, words)], capture_output=True, text=True, timeout=300)
        assert not done.returncode, done.stderr
        return [float(word) for word in done.stdout.split()]

    return run


@pytest.fixture(scope="module")
def check(tmp_path_factory):
    return checks(tmp_path_factory.mktemp("pool"), "-O1")


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_each_task_runs_once_and_sees_the_wave_before(check, threads):
    waves, faults = check("stress", threads, 1500)
    assert waves >= 1500 and not faults


def test_waves_go_on_without_threads_that_are_away_and_those_do_no_harm_later(check):
    waves, faults = check("late", 4, 100)
    assert waves > 200 and not faults


@pytest.mark.parametrize(("threads", "cores"), [(2, 1), (16, 14), (64, 32)])
def test_threads_that_keep_stalling_are_shed_and_then_taken_back(check, threads, cores):
    working = check("shed", threads, cores)  # in each tenth of a second; the machine is free from the 40th
    assert 0.85 * cores <= sum(working[5:40]) / 35 <= 1.1 * cores
    assert working[65:] == [threads] * 15


def test_a_stall_now_and_then_sheds_nothing(check):
    assert check("shed", 16, 16) == [16] * 80


@pytest.mark.parametrize(("threads", "slowness"), [(2, 1), (2, 2), (2, 3), (8, 2), (8, 4)])
def test_a_slow_core_holds_few_tasks(check, threads, slowness):
    (time,) = check("unequal", threads, slowness)
    assert time <= 1.15 * 48 * threads / (threads - 1 + 1 / slowness)


@pytest.mark.skipif(not os.environ.get("LANEC_TEST_ALL"), reason="it is slow: set LANEC_TEST_ALL=1")
@pytest.mark.parametrize("threads", [2, 5, 64])
def test_the_gate_orders_all_that_waves_share(threads, tmp_path):
    run = checks(tmp_path, *sanitised("tsan").flags)
    assert run("stress", threads, 5000)[1] == run("late", threads, 100)[1] == 0
