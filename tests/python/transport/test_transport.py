"""Tests the transport from Python. Its promises are tested in tests/transport."""

import gc
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from tensors import assert_same, awkward

import towline


@pytest.fixture(params=["shm", "tcp", "ucx"])
def backend(request):
    return request.param


@pytest.fixture
def owner(backend):
    with towline.Agent(backend=backend) as agent:
        yield agent


@pytest.fixture
def peer(owner, backend):
    with towline.Agent(listen=None, backend=backend) as agent:
        yield agent.connect(owner.address)


def run_script(text, **environment):
    command = [sys.executable, "-c", "import torch, towline\n" + textwrap.dedent(text)]
    environment = {**os.environ, **environment}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)


def test_small_transfers_that_are_held_keep_their_own_outcomes(owner, peer):
    owner.expose("w", torch.ones(4))
    mine, misshapen = torch.zeros(4), torch.zeros(5)
    peer.read("w", mine).wait()
    for _ in range(2):
        failed, landed, again = (peer.read("w", into) for into in (misshapen, mine, mine))
        assert landed is not again
        landed.wait()
        again.wait()
        with pytest.raises(towline.MismatchError):
            failed.wait()
        del failed, landed, again
        gc.collect()
        peer.read("w", mine.zero_()).wait()
        assert torch.equal(mine, torch.ones(4))


def test_one_tensor_with_a_gate_and_a_notice(owner, peer):
    theirs, mine = torch.zeros(4, 8), torch.empty(4, 8)
    owner.expose("w", theirs, writable=True)
    ready = towline.Event()
    transfer = peer.write("w", mine, notice=b"step 7", after=ready)
    assert isinstance(transfer, towline.Event)
    assert not transfer.done()
    mine.fill_(7)
    ready.set()
    assert owner.next_notice(timeout=30) == b"step 7"
    assert torch.equal(theirs, mine)
    with pytest.raises(towline.InvalidArgumentError, match="ends by itself"):
        transfer.set()


def test_a_prepared_transfer_runs_again_and_again(owner, peer):
    theirs, mine = torch.zeros(6, 4), torch.zeros(3, 4)
    owner.expose("kv", theirs, writable=True)
    read = peer.prepare_read("kv", mine, remote_rows=[5, 0, 2], checksum=True)
    write = peer.prepare_write("kv", mine, remote_rows=[1, 3, 4], urgent=False)
    for step in range(3):
        theirs.normal_()
        write.run(after=read.run(timeout=30), notice=b"%d" % step).wait()
        assert owner.next_notice(timeout=30) == b"%d" % step
        assert torch.equal(theirs[[1, 3, 4]], theirs[[5, 0, 2]])
    with pytest.raises(towline.MismatchError, match="shape"):
        peer.prepare_read("kv", mine)
    with pytest.raises(RuntimeError, match="not resizable"):
        mine.untyped_storage().resize_(0)


def test_a_set_that_differs_from_the_last_in_any_way_is_planned_anew(owner, peer):
    theirs = {f"t{i:03}": torch.randn(4, 4) for i in range(100)}
    grant = owner.expose("w", theirs, writable=True)

    def blank(names=theirs, **instead):
        return {name: torch.zeros(4, 4) for name in names} | instead

    def assert_reads(mine):
        peer.read("w", mine).wait()
        assert all(torch.equal(mine[name], theirs[name]) for name in mine)

    base = torch.zeros(4, 8)
    for changed in [
        blank(reversed(theirs)),
        blank(t099=torch.zeros(4, 4).t()),
        blank(t098=base[:, :4], t099=base[:, 4:]),
        blank(t098=base[:, 4:], t099=base[:, :4]),
    ]:
        assert_reads(blank())
        assert_reads(blank())
        assert_reads(changed)
        base.zero_()
    for wrong, field in [(torch.zeros(4, 4).int(), "dtype"), (torch.zeros(2, 8), "shape")]:
        assert_reads(blank())
        with pytest.raises(towline.MismatchError, match=field):
            peer.read("w", blank(t099=wrong)).wait()

    grant.revoke()
    theirs = dict(reversed(theirs.items()))
    owner.expose("w", {"first": torch.zeros(3)} | theirs, writable=True)
    assert_reads(blank())
    mine = {name: tensor.normal_() for name, tensor in blank().items()}
    peer.write("w", mine).wait()
    assert all(torch.equal(mine[name], theirs[name]) for name in mine)


def test_a_shared_arena_is_mapped_by_a_peer_on_this_host():
    def mappings():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return sorted(line.split()[1] for line in lines if "memfd:towline" in line)

    gc.collect()
    before = mappings()
    source = towline.Arena.pack(awkward(), shared=True)
    into = towline.Arena.empty({name: (each.dtype, each.shape) for name, each in source.items()})
    with towline.Agent() as agent, agent.expose("w", dict(source)):
        peer = agent.connect(agent.address)
        peer.read("w", into, checksum=True).wait()
        assert peer.backend == "shm"
        assert mappings() == sorted([*before, "r--s", "rw-s"])
    assert_same(into, source)


def test_any_strides_on_either_side(owner, peer):
    source = towline.Arena.pack(awkward())
    owner.expose("w", dict(source))
    into = {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in source.items()}
    frame = torch.zeros(6, 20)
    into["plain"] = frame[:, 2:18:2]
    peer.read("w", into=into).wait()
    assert_same(into, source)
    assert frame.count_nonzero() == source["plain"].count_nonzero()


@pytest.mark.parametrize("rows", [list, torch.tensor, np.array])
def test_pages_of_every_layer(owner, peer, rows):
    theirs = {f"layer{i}": torch.randn(2, 50, 16) for i in range(3)}
    cache = {name: torch.zeros(2, 20, 16) for name in theirs}
    owner.expose("kv", theirs)
    peer.read("kv", into=cache, remote_rows=rows([40, 3]), local_rows=rows([1, 19]), dim=1).wait()
    for name, layer in theirs.items():
        expected = torch.zeros(2, 20, 16).index_copy_(1, torch.tensor([1, 19]), layer[:, [40, 3]])
        assert torch.equal(cache[name], expected)


@pytest.mark.parametrize("rows", [[0.5], torch.tensor([True, False]), [[0]], 3, [2**70]])
def test_rows_are_row_numbers(peer, rows):
    with pytest.raises(towline.InvalidArgumentError, match="remote_rows must be a flat sequence"):
        peer.read("kv", into=torch.zeros(2), remote_rows=rows)


def test_exposed_storage_cannot_be_freed_until_it_is_revoked(owner, peer):
    tensor = torch.ones(1000)
    into = torch.zeros(1000)
    with owner.expose("a", tensor), owner.expose("b", tensor[:10]):
        peer.read("a", into=into).wait()
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
    tensor.untyped_storage().resize_(0)
    into.untyped_storage().resize_(0)
    with pytest.raises(towline.NotFoundError, match="nothing named 'a'"):
        peer.read("a", into=torch.zeros(1000)).wait()


@pytest.mark.parametrize(
    "make",
    [
        torch.ones,
        lambda n: torch.from_numpy(np.ones(n, "f")),
        lambda n: torch.ones(n).share_memory_(),
    ],
)
def test_a_grant_outlives_its_handle_and_its_tensor(owner, peer, make):
    owner.expose("w", make(1_000_000))
    gc.collect()
    into = make(1_000_000).zero_()
    shared = into.is_shared()
    peer.read("w", into=into).wait()
    assert into.sum() == 1_000_000
    assert into.is_shared() == shared


@pytest.mark.parametrize("origin", ["torch", "numpy", "safetensors"])
def test_a_granted_tensor_cannot_move_to_shared_memory(owner, peer, tmp_path, origin):
    tensor = torch.ones(10_000_000)
    if origin == "numpy":
        tensor = torch.from_numpy(tensor.numpy().copy())
    elif origin == "safetensors":
        towline.save({"w": tensor}, tmp_path)
        tensor = safetensors.torch.load_file(tmp_path / "model.safetensors")["w"]
    into = torch.zeros(10_000_000)
    with owner.expose("w", tensor):
        with pytest.raises(towline.InvalidArgumentError, match="old memory"):
            tensor.share_memory_()
        tensor.zero_()[0] = 7
        peer.read("w", into=into).wait()
        assert into.sum() == 7
    with owner.expose("w", tensor.share_memory_()):
        tensor.share_memory_()[0] = 8
        peer.read("w", into=into).wait()
        assert into.sum() == 8


def test_a_forked_data_loader_reads_a_granted_tensor(owner, peer):
    tensor, into = torch.arange(8.0).view(4, 2), torch.zeros(4, 2)
    owner.expose("w", tensor)
    loader = torch.utils.data.DataLoader(
        torch.utils.data.TensorDataset(tensor),
        batch_size=None,  # Each item is then a view of the granted storage.
        num_workers=1,
        timeout=60,
        multiprocessing_context="fork",
    )
    assert [row.tolist() for (row,) in loader] == tensor.tolist()
    with pytest.raises(towline.InvalidArgumentError, match="before exposing it, or revoke the"):
        tensor.share_memory_()
    peer.read("w", into=into).wait()
    assert torch.equal(into, tensor)


def test_a_numpy_view_goes_on_forbidding_a_resize(owner):
    tensor = torch.ones(1000)
    view = tensor.numpy()
    owner.expose("w", tensor).revoke()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(0)
    assert view.sum() == 1000


def test_errors_are_also_the_built_in_kinds(owner, peer):
    with pytest.raises(TimeoutError):
        owner.next_notice(timeout=0)
    with pytest.raises(KeyError, match=r"^cannot read 'w' from 127"):
        peer.read("w", into=torch.zeros(1)).wait()
    transfer = peer.read("w", into=torch.zeros(1), after=towline.Event())
    transfer.cancel()
    with pytest.raises(towline.CancelledError):
        transfer.wait()
    with pytest.raises(towline.AccessError, match="refused the token"):
        towline.Agent(token="wrong").connect(owner.address)
    with pytest.raises(towline.InvalidArgumentError, match="no option 'stream'"):
        towline.Agent(stream=2)


def test_the_token_file_is_made_private_and_shared(tmp_path, monkeypatch):
    monkeypatch.delenv("TOWLINE_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with towline.Agent() as first:
        path = tmp_path / "towline" / "token"
        assert path.stat().st_mode & 0o777 == 0o600
        assert towline.Agent().connect(first.address).backend
        assert towline.Agent(token=path.read_text()).connect(first.address).backend
    path.chmod(0o644)
    with pytest.raises(towline.AccessError, match="chmod 600"):
        towline.Agent()


def test_a_program_can_exit_with_transfers_under_way():
    result = run_script("""
        import numpy
        agent = towline.Agent()
        agent.expose("w", torch.ones(20_000_000))
        peer = agent.connect(agent.address)
        for _ in range(10):
            peer.read("w", into=torch.from_numpy(numpy.empty(20_000_000, "f")))
        peer.read("w", into=torch.empty(1), after=towline.Event())
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_child_forked_while_another_thread_borrows_tensors_can_borrow_its_own():
    result = run_script("""
        import os, signal
        tensors = {str(i): torch.zeros(1) for i in range(5000)}
        into = {name: torch.zeros(1) for name in tensors}
        agent = towline.Agent()
        agent.expose("w", tensors)
        peer = agent.connect(agent.address)
        peer.read("w", into).wait()
        for _ in range(50):
            gate = towline.Event()
            transfers = [peer.read("w", into, after=gate) for _ in range(8)]
            gate.set()
            transfers[0].wait()
            if (child := os.fork()) == 0:
                signal.alarm(20)
                towline.Arena.pack({"w": torch.zeros(1)})
                os._exit(0)
            assert os.waitpid(child, 0)[1] == 0
        print("done")
    """)
    assert result.stdout == "done\n", result.stderr


def test_a_forked_child_cannot_use_or_harm_its_parents_agent():
    result = run_script("""
        import os, sys
        agent = towline.Agent()
        grant = agent.expose("w", torch.ones(4))
        peer = agent.connect(agent.address)
        into = torch.zeros(4)
        pending = peer.read("w", into=torch.zeros(4), after=towline.Event())
        if (child := os.fork()) == 0:
            try:
                pending.wait()
            except towline.Error as error:
                print(error)
            pending.cancel()
            try:
                peer.read("w", into=into)
            except towline.Error as error:
                print(error)
            grant.revoke()
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        peer.read("w", into=into).wait()
        print(into.sum().item())
    """)
    assert result.stdout.splitlines() == [
        "this transfer belongs to the parent process",
        "this agent belongs to the parent process (make one after the fork)",
        "4.0",
    ]
