"""Tests Towline inside a user's program: its log, and its forks."""

import logging

import pytest
import torch
from launching import eventually, logged, run_script
from torch import nn

import towline

WARNS = """
    import logging, os, sys, time, torch, towline
    def warn():
        model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(2)))
        towline.offload(model)
        model[0].weight.data = torch.zeros(2, 2)
        model(torch.ones(2))
"""


def test_a_transport_threads_warning_goes_to_logging(start_node, node, pool, caplog, capfd):
    other = start_node("--join", node.address)
    pool.publish("100%s", torch.ones(1 << 20), replicas=2)
    weights = pool["100%s"]
    other.kill()
    # A read may end before the dead node has been missed.
    eventually(lambda: weights.read(torch.zeros(1 << 20)) or "going on without" in caplog.text)
    [message] = logged(caplog, f"going on without the node at {other.address}")
    assert ("towline", logging.WARNING, message) in caplog.record_tuples
    assert "going on" not in capfd.readouterr().err


def test_a_warning_just_before_the_exit_is_not_lost():
    body = "    logging.basicConfig(stream=sys.stdout, format='%(name)s: %(message)s'); warn()"
    done = run_script(WARNS + body)
    assert done.stdout.startswith("towline: the offloaded parameter '0.weight' was given new")
    assert done.stderr == ""


def test_a_forked_child_logs_for_itself():
    body = """
    warn()
    if (child := os.fork()) == 0:
        logging.basicConfig(stream=sys.stdout, format="child: %(message)s")
        warn()
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0
    """
    done = run_script(WARNS + body)
    assert done.stdout.startswith("child: the offloaded parameter")
    assert "the offloaded parameter" in done.stderr


def test_a_warning_just_before_a_worker_ends_is_not_lost():
    body = """
    import multiprocessing
    class Slow(logging.Handler):
        def emit(self, record):
            time.sleep(0.2)
            print("heard", flush=True)
    logging.getLogger("towline").addHandler(Slow())
    multiprocessing.get_context("fork").Process(target=warn).start()
    """
    assert run_script(WARNS + body).stdout == "heard\n"


class Rows(torch.utils.data.Dataset):
    """Each worker reads from an arena that it inherits, and through a pool client of its own."""

    def __init__(self, address, arena):
        self.address, self.arena = address, arena

    def __len__(self):
        return 8

    def __getitem__(self, index):
        with towline.Pool(self.address) as own:
            return own.pull("rows")["rows"][index] + self.arena["rows"][index]


@pytest.mark.parametrize("persistent", [False, True])
def test_dataloader_workers_fork_beside_a_streamed_model(node, pool, persistent):
    resident = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    rows = {"rows": torch.randn(8, 256)}
    pool.publish("m", resident.state_dict())
    pool.publish("rows", rows)
    with towline.meta_parameters():
        model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4)))
    towline.offload(model, pool["m"])
    loader = torch.utils.data.DataLoader(
        Rows(node.address, towline.Arena.pack(rows)),
        batch_size=2,
        num_workers=2,
        multiprocessing_context="fork",
        persistent_workers=persistent,
        timeout=60,
    )
    with torch.no_grad():
        for _ in range(3):
            for batch, wanted in zip(loader, (2 * rows["rows"]).split(2), strict=True):
                assert torch.equal(model(batch), resident(wanted))
    assert pool.publish("m", resident.state_dict()) == 2
