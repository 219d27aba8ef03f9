"""`./dev gpu-check` outlives parts that hang, and gives no figure for wrong bytes."""

import importlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from launching import eventually

# This ignores the interrupt, and has a child in its group and an orphan in a session of its own.
HANGS = """
    trap '' INT TERM
    sleep 600 & echo $! >>pids
    (setsid sleep 600 & echo $! >>pids)
    echo $$ >>pids
    echo about to hang
    wait
"""


@pytest.fixture
def start_check(root, tmp_path):
    """Runs stages of shell scripts as `gpu-check` runs its own, in `tmp_path`."""
    started = []

    def start(stages, seconds):
        body = f"""if True:
            import pathlib, sys
            from gpu.check import run
            from gpu.supervisor import Part
            stages = [[Part(name, ["sh", "-c", script], *rest) for name, script, *rest in stage]
                      for stage in {stages!r}]
            sys.exit(not run(stages, {seconds}, pathlib.Path("out"), "A title"))
        """
        environment = {**os.environ, "PYTHONPATH": str(root / "bench")}
        command = [sys.executable, "-c", body]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.wait()


def survivors(folder):
    processes = (folder / "pids").read_text().split()
    assert len(processes) == 3
    return [each for each in processes if Path("/proc", each).exists()]


def test_a_part_that_hangs_is_ended_with_its_children_and_the_next_runs(start_check, tmp_path):
    later = (
        'for p in $(cat pids); do test ! -e /proc/$p || exit 1; done; cp "$GPU_CHECK_REPORT" seen'
    )
    check = start_check(
        [[("stuck", HANGS, 2), ("beside", "true", 60)], [("later", later, 60)]], 600
    )
    assert check.wait() == 1
    assert survivors(tmp_path) == []
    assert "`stuck` was ended at its limit" in (tmp_path / "seen").read_text()
    report = (tmp_path / "out/gpu-check.md").read_text()
    for words in ("    about to hang", "`beside` passed", "`later` passed", "not pass: `stuck`."):
        assert words in report
    assert "[stuck] about to hang" in (tmp_path / "out/gpu-check.log").read_text()


def test_the_deadline_ends_a_part_before_its_own_limit(start_check, tmp_path):
    assert start_check([[("slow", "sleep 600", 600)], [("later", "touch ran", 60)]], 7).wait() == 1
    report = (tmp_path / "out/gpu-check.md").read_text()
    assert "`slow` was ended at its limit" in report
    assert "`later` did not run, since no time was left" in report
    assert not (tmp_path / "ran").exists()


def test_a_check_that_is_terminated_leaves_no_process(start_check, tmp_path):
    check, log = start_check([[("stuck", HANGS, 600)]], 600), tmp_path / "out/gpu-check.log"
    eventually(lambda: log.exists() and "about to hang" in log.read_text())
    check.send_signal(signal.SIGTERM)
    assert check.wait() == 1
    assert survivors(tmp_path) == []


def test_nothing_runs_after_an_essential_part_fails(start_check, tmp_path):
    first = [("build", "echo no compiler; exit 3", 60, True), ("beside", "sleep 600", 600)]
    assert start_check([first, [("later", "touch ran", 60)]], 600).wait() == 1
    report = (tmp_path / "out/gpu-check.md").read_text()
    assert "`build` failed with status 3" in report
    assert "    no compiler" in report
    assert "`later` did not run, since `build` failed" in report
    assert not (tmp_path / "ran").exists()


def test_the_measurements_do_not_wait_for_the_cpp_tests_to_compile(root, tmp_path):
    for folder in ("build/gpu/deps", "build/gpu/python/towline", "python/towline"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "build/gpu/deps/deps.unpacked").touch()
    for tool in ("cmake", "ctest"):
        (tmp_path / tool).write_text('#!/bin/sh\necho "$@"\n')
        (tmp_path / tool).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable}
    environment |= {"GPU_CHECK_DEPS": str(tmp_path), "GPU_CHECK_DEVICE": "cpu"}

    def commands_of(step):
        command = ["bash", root / "bench/gpu/steps.sh", step]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert "--target _core towline\n" in commands_of("build")
    assert "core_test" not in commands_of("build")
    assert "--target core_test\n" in commands_of("cpp-tests")


def test_rows_are_judged_and_wrong_bytes_or_a_missing_peer_give_no_figure(root, monkeypatch):
    monkeypatch.setenv("GPU_CHECK_DEVICE", "cpu")
    monkeypatch.syspath_prepend(root / "bench")
    ends, table, timing = (importlib.import_module(f"gpu.{n}") for n in ("ends", "table", "timing"))
    monkeypatch.setattr(table, "ON_GPU", True)
    source, into = ends.Cache().source(False), ends.Cache().zeros(False)

    def short_copy():
        return timing.Trial(
            lambda: into[:-1].copy_(source[:-1]), into.zero_, ends.Cache().checker(into)
        )

    fast, slow, wrong, missing = timing.race(
        {
            "fast": lambda: lambda: (timing.Sample(0.9, 0), "a route"),
            "slow": lambda: lambda: (timing.Sample(1.0, 0), ""),
            "wrong": short_copy,
            "missing": lambda: importlib.import_module("no_such_peer"),
        }
    )
    assert len(fast.samples) == 7
    assert "0.95x, met" in table.Row("", 1, fast, slow, 0.95).cells()
    assert "0.95x, **short**" in table.Row("", 1, slow, fast, 0.95).cells()
    assert table.Row("", 1, wrong, fast, 0.95).has_failed()
    assert "wrong bytes" in table.Row("", 1, wrong, fast, 0.95).cells()[1]
    beside_missing = table.Row("", 1, fast, missing, 3, is_other_a_peer=True)
    assert not beside_missing.has_failed()
    assert "No module named 'no_such_peer'" in beside_missing.cells()[4]
    assert "3x" in beside_missing.cells()
