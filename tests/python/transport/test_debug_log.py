"""Tests the debug log from Python and from the command, with the target in another process."""

import logging
import os
import re
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from launching import logged, run_script
from models import X

import towline

TARGET = """
import sys, torch, towline
agent = towline.Agent()
agent.expose("w", torch.ones(4))
print(agent.address, flush=True)
sys.stdin.read()
"""

INITIATOR = """
import logging, sys, torch
{before_import}
import towline
peer = towline.Agent(listen=None).connect(sys.argv[1])
{after_connect}
peer.read("w", torch.zeros(4)).wait()
"""


def start_target(**environment):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-c", TARGET]
    return subprocess.Popen(command, env={**os.environ, **environment}, text=True, **pipes)


@pytest.fixture(scope="module")
def address():
    with start_target() as target:
        yield target.stdout.readline().strip()


def read_in_a_process(address, before_import="", after_connect="", **environment):
    """Returns what the process wrote to standard error."""
    script = INITIATOR.format(before_import=before_import, after_connect=after_connect)
    return run_script(script, address, **environment).stderr


def test_the_variable_logs_both_sides_without_any_logging_setup():
    with start_target(TOWLINE_LOG="debug") as target:
        address = target.stdout.readline().strip()
        initiator_log = read_in_a_process(address, TOWLINE_LOG="debug")
        _, target_log = target.communicate()
    assert f"towline: transfer 1: submitted: read 'w' from {address}\n" in initiator_log
    assert len(re.findall(r"transfer 1: ended after \d+ us: ok", initiator_log)) == 1
    assert re.search(r"towline: peer 127.0.0.1:\d+: opened grant 1, 'w'", target_log)


@pytest.mark.parametrize(
    ("when", "statement", "prefix"),
    [
        ("before_import", "logging.basicConfig(level=logging.DEBUG)", "DEBUG:towline:"),
        ("after_connect", "logging.getLogger('towline').setLevel(logging.DEBUG)", "towline: "),
    ],
)
def test_the_loggers_level_turns_it_on(address, when, statement, prefix):
    assert f"{prefix}transfer 1: ended after" in read_in_a_process(address, **{when: statement})


@pytest.mark.parametrize("logger", ["towline", None])
def test_it_follows_the_level_up_and_down(address, logger, caplog, capfd):
    with towline.Agent(listen=None) as agent:
        read = agent.connect(address).prepare_read("w", torch.zeros(4))
        read.run().wait()
        with caplog.at_level(logging.DEBUG, logger):
            read.run().wait()
            [ended] = logged(caplog, "ended after")
        assert ("towline", logging.DEBUG, ended) in caplog.record_tuples
        read.run().wait()
        with caplog.at_level(logging.DEBUG, logger):
            read.run(notice=b"").wait()
            [notice] = logged(caplog, "sending the notice")
    first, second = (int(re.match(r"transfer (\d+): ", line)[1]) for line in (ended, notice))
    assert second == first + 1, "a transfer took an id while the log was off"
    assert "transfer" not in capfd.readouterr().err


@pytest.mark.parametrize("call", ["pull", "publish", "forward"])
def test_a_new_level_reaches_a_pool_and_a_model_that_exist_already(
    pool, resident, model, call, caplog
):
    pool.publish("w", resident.state_dict())
    towline.offload(model, source=pool["w"], prefetch=0)
    calls = {
        "pull": lambda: pool.pull("w"),
        "publish": lambda: pool.publish("other", {"w": torch.ones(4)}),
        "forward": lambda: model(X),
    }
    with caplog.at_level(logging.DEBUG, "towline"), torch.no_grad():
        calls[call]()
        assert logged(caplog, "submitted: write" if call == "publish" else "submitted: read 'w@")


def test_the_command_follows_the_variable_and_warns_of_a_wrong_value(node, command, tmp_path):
    safetensors.torch.save_file({"w": torch.ones(4)}, tmp_path / "w.safetensors")
    arguments = ["push", "w", tmp_path / "w.safetensors", "--pool", node.address]
    assert "towline: transfer 1: submitted" in command(*arguments, TOWLINE_LOG="debug").stderr
    warning = "towline: TOWLINE_LOG is ignored: it must be debug or empty, not 'loud'\n"
    errors = command(*arguments, TOWLINE_LOG="loud").stderr
    assert errors.count(warning) == 1
    assert "transfer 1" not in errors
