"""Tests groups of processes, as torchrun starts them, against Gloo."""

import os
import signal
import socket
import subprocess
import sys
import textwrap

import pytest
from launching import torchrun

import towline

PRELUDE = """
import os, signal, sys, pytest, torch, torch.distributed as dist, towline
rank = int(os.environ["RANK"])
"""


@pytest.fixture
def script(tmp_path):
    def write(body):
        (tmp_path / "rank.py").write_text(PRELUDE + textwrap.dedent(body))
        return tmp_path / "rank.py"

    return write


def test_collectives_agree_with_gloo(script):
    body = """
        dist.init_process_group("gloo")
        group = towline.Group.from_torch()
        assert (group.rank, group.size) == (rank, 3)
        torch.manual_seed(rank)

        ops = {"sum": dist.ReduceOp.SUM, "min": dist.ReduceOp.MIN, "max": dist.ReduceOp.MAX}
        for op, theirs in ops.items():
            for dtype in [torch.float64, torch.float32, torch.int64, torch.int8, torch.uint8]:
                for shape in [(), (3, 5), (301, 203)]:
                    mine = torch.randint(0, 127, shape).to(dtype)
                    expected = mine.clone()
                    dist.all_reduce(expected, theirs)
                    group.all_reduce(mine, op)
                    assert torch.equal(mine, expected), (op, dtype, shape)

        # Half precision is summed in float32, and strides and names may be anything.
        for dtype in [torch.float16, torch.bfloat16]:
            base = (torch.randn(400, 600) * 100).to(dtype)
            mine = {"t": base[:, ::2].t(), "nan": torch.tensor([torch.nan if rank == 1 else 0.0])}
            gaps = base[:, 1::2].clone()
            terms = [torch.empty(300, 400) for _ in range(3)]
            dist.all_gather(terms, mine["t"].float().contiguous())
            group.all_reduce(mine)
            assert torch.equal(mine["t"], (terms[0] + terms[1] + terms[2]).to(dtype))
            assert torch.equal(base[:, 1::2], gaps) and mine["nan"].isnan()

        mine = torch.randn(rank, 4)
        expected = [None] * 3
        dist.all_gather_object(expected, mine)
        assert all(map(torch.equal, group.all_gather(mine), expected))
        named = group.gather({"x": mine}, root=2)
        assert named is None if rank != 2 else torch.equal(named[1]["x"], expected[1])
        whole = torch.zeros(3, 4)
        group.all_gather(mine, into=whole.split([0, 1, 2]))
        assert torch.equal(whole, torch.cat(expected))

        image = torch.full((4, 6), float(rank))
        edges = {r: c for r, c in [(rank - 1, 0), (rank + 1, -1)] if 0 <= r < 3}
        group.exchange({r: image[:, 2] for r in edges}, {r: image[:, c] for r, c in edges.items()})
        assert all((image[:, c] == r).all() for r, c in edges.items())

        theirs = dist.new_group([1, 2])
        for pair in [group.subgroup([1, 2]), towline.Group.from_torch(theirs) if rank else None]:
            assert (pair is None) == (rank == 0)
            if pair:
                value = torch.tensor(rank)
                pair.broadcast(value, root=1)
                assert value == 2

        # An exception, in a round or in one rank's arguments, reaches all and spoils nothing.
        with pytest.raises(KeyError if rank == 1 else towline.RankError, match="'oops'"):
            with group.round():
                if rank == 1:
                    raise KeyError("oops")
                group.barrier()
        with pytest.raises(towline.Error, match="expected a tensor"):
            group.all_reduce("text" if rank == 2 else torch.zeros(1))
        with pytest.raises(towline.Error, match="cannot do arithmetic on complex64"):
            group.all_reduce(torch.zeros(1, dtype=torch.complex64))
        group.barrier()
        dist.destroy_process_group()
        print("passed")
    """
    assert torchrun(script(body)).count("passed") == 3


def test_cpp_and_python_ranks_form_one_group(root):
    choose = 'if [ "$RANK" = 1 ]; then exec "$1" "$2"; else exec "$3"; fi'
    programs = [sys.executable, root / "examples/ranks.py", root / "build/dev/bin/ranks"]
    output = torchrun("--no-python", "sh", "-c", choose, "sh", *programs)
    assert sorted(output.splitlines()) == [f"rank {r}: gathered 6 values, sum 3" for r in range(3)]


@pytest.mark.parametrize("backend", ["shm", "tcp", "ucx"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_ranks_death_reaches_all(script, backend, fate):
    body = f"""
        group = towline.Group.from_torch(backend="{backend}", peer_timeout=3)
        assert group.route((rank + 1) % 3).startswith("{backend}")
        data = torch.ones(1 << 20)
        with pytest.raises(towline.ConnectionError, match="rank 1"):
            for step in range(10):
                if (rank, step) == (1, 3):
                    os.kill(os.getpid(), {int(fate)})
                group.all_reduce(data, "max")
        group.subgroup([0, 2]).all_reduce(data)
        assert (data == 2).all()
    """
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(unused.getsockname()[1])}
    command = [sys.executable, script(body)]
    ranks = [
        subprocess.Popen(command, env={**os.environ, **place, "RANK": str(r), "WORLD_SIZE": "3"})
        for r in range(3)
    ]
    try:
        assert [ranks[0].wait(120), ranks[2].wait(120)] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
            process.wait()


def test_without_a_launcher_it_says_so(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(towline.InvalidArgumentError, match=r"RANK is not set .*torchrun"):
        towline.Group.from_torch()
