"""Events and `Pool.wait_async` can be awaited, and a cancelled await leaves nothing running."""

import asyncio
import gc
import os
import threading
import weakref

import pytest
import torch
from launching import eventually, run_script

import towline


@pytest.fixture
def agent():
    with towline.Agent() as made:
        yield made


@pytest.fixture
def peer(agent):
    agent.expose("ones", torch.ones(1 << 20))
    with towline.Agent(None) as reader:
        yield reader.connect(agent.address)


def count(folder):
    return len(os.listdir(f"/proc/self/{folder}"))


async def started(awaitable):
    task = asyncio.ensure_future(awaitable)
    await asyncio.sleep(0)
    return task


async def awaiting(event):
    await event


def test_many_transfers_are_awaited_with_no_thread_or_descriptor_for_each(agent, peer):
    agent.expose("rows", torch.arange(500.0))

    async def main():
        await peer.read("ones", torch.zeros(1 << 20))
        gate, rows = towline.Event(), torch.zeros(500)
        reads = [
            peer.read("rows", rows, remote_rows=[i], local_rows=[i], after=gate) for i in range(500)
        ]
        before = count("task") + count("fd")
        everything = await started(asyncio.gather(*reads, *map(awaiting, reads)))
        assert count("task") + count("fd") < before + 10
        assert not everything.done()
        threading.Thread(target=gate.set).start()
        assert await everything == [None] * 1000
        assert torch.equal(rows, torch.arange(500.0))

    asyncio.run(main())


@pytest.mark.parametrize("wrap", [awaiting, asyncio.ensure_future])
def test_an_await_raises_the_transfers_error(peer, wrap):
    async def main():
        with pytest.raises(towline.NotFoundError, match="absent"):
            await wrap(peer.read("absent", torch.zeros(1)))
        with pytest.raises(towline.TimeoutError):
            await wrap(peer.read("ones", torch.zeros(1 << 20), after=towline.Event(), timeout=0.01))

    asyncio.run(main())


@pytest.mark.parametrize("timeout", [0, 0.01])  # With 0, the task is cancelled before it starts.
def test_a_timeout_stops_the_transfer(peer, timeout):
    async def main():
        gate, into = towline.Event(), torch.zeros(1 << 20)
        transfer = peer.read("ones", into, after=gate)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(transfer, timeout)
        assert transfer.done()
        gate.set()
        with pytest.raises(towline.CancelledError):
            await transfer
        await peer.read("ones", torch.zeros(1 << 20))
        assert not into.any()

    asyncio.run(main())


@pytest.mark.usefixtures("over_tcp")
def test_a_task_that_is_cancelled_again_and_again_ends_only_after_its_transfer(peer, agent):
    agent.expose("large", torch.ones(1 << 26))

    async def main():
        into = torch.zeros(1 << 26)
        transfer = peer.read("large", into)
        task = await started(awaiting(transfer))
        while not into[:: 1 << 16].any():
            await asyncio.sleep(0)
        while task.cancel():
            await asyncio.sleep(0)
        assert transfer.done()
        into.zero_()
        await peer.read("ones", torch.zeros(1 << 20))
        assert not into.any()

    asyncio.run(main())


def test_a_shield_lets_the_transfer_go_on(peer):
    async def main():
        gate, into = towline.Event(), torch.zeros(1 << 20)
        transfer = peer.read("ones", into, after=gate)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.shield(transfer), 0.01)
        gate.set()
        await transfer
        assert into.all()

    asyncio.run(main())


def test_a_plain_event_outlives_a_cancelled_await_and_is_not_kept():
    async def main():
        event = towline.Event()
        cancelled, patient = await started(event), await started(event)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert not event.done()
        event.set()
        await patient
        never = towline.Event()
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(never, 0.01)
        dropped = weakref.ref(never)
        del never
        await asyncio.sleep(0)
        gc.collect()
        assert dropped() is None

    asyncio.run(main())


def test_loops_on_several_threads_await_one_event_and_leave_no_descriptor():
    event, waiting = towline.Event(), threading.Barrier(4)

    async def main():
        task = await started(event)
        waiting.wait()
        await task

    gc.collect()
    before = count("fd")
    threads = [threading.Thread(target=asyncio.run, args=[main()]) for _ in range(3)]
    for thread in threads:
        thread.start()
    waiting.wait()
    event.set()
    for thread in threads:
        thread.join()
    gc.collect()
    assert count("fd") <= before


def test_a_task_that_is_dropped_with_its_loop_stops_its_transfer(peer):
    transfer = peer.read("ones", torch.zeros(1 << 20), after=towline.Event())
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda *_: None)
    loop.run_until_complete(started(awaiting(transfer)))
    assert not transfer.done()
    loop.close()
    gc.collect()
    with pytest.raises(towline.CancelledError):
        transfer.wait(0)


@pytest.fixture
def caches(agent):
    theirs, mine = torch.rand(2, 2, 4, 3, 1, 8), torch.zeros(2, 2, 4, 3, 1, 8)
    with towline.KvCache(agent, theirs) as prefill, towline.KvCache(agent, mine) as decode:
        yield prefill, decode, theirs, mine


def test_a_hand_off_is_awaited_layer_by_layer(caches):
    prefill, decode, theirs, mine = caches

    async def main():
        offer = prefill.offer(range(4), 12, layerwise=True)
        pull = decode.pull(offer.ticket, range(4))
        for layer in range(2):
            asyncio.get_running_loop().call_soon(offer.announce, layer)
            await pull.layer(layer)
            assert torch.equal(mine[layer], theirs[layer])
        await asyncio.gather(offer, pull)

    asyncio.run(main())


@pytest.mark.parametrize("awaited", ["offer", "pull", "layer"])
def test_a_cancelled_await_ends_the_hand_off(caches, awaited):
    prefill, decode, _, mine = caches

    async def main():
        offer = prefill.offer(range(4), 12, layerwise=True, lease=600)
        pull = decode.pull(offer.ticket, range(4))
        event = {"offer": offer, "pull": pull, "layer": pull.layer(1)}[awaited]
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(event, 0.01)
        assert (offer if awaited == "offer" else pull).done()
        offer.announce(0)
        for outcome in await asyncio.gather(offer, pull, return_exceptions=True):
            assert isinstance(outcome, towline.Error)
        assert not mine.any()

    asyncio.run(main())


def test_a_version_is_awaited_while_the_loop_goes_on(pool):
    async def main():
        first = pool.publish("policy", {"w": torch.zeros(2)})
        task = await started(pool.wait_async("policy", after=first))
        with pytest.raises(towline.TimeoutError, match="no version of 'policy' above 1"):
            await pool.wait_async("policy", after=first, timeout=0.05)
        with pytest.raises(towline.InvalidArgumentError, match="`after`"):
            await pool.wait_async("policy", after=-1)
        assert not task.done()
        second = pool.publish("policy", {"w": torch.ones(2)})
        assert (await task).version == second

    asyncio.run(main())


@pytest.mark.parametrize("directory", ["embedded", "frozen", "etcd"])
def test_a_cancelled_wait_for_a_version_leaves_no_thread(start_node, start_etcd, directory):
    joined = ["--join", start_etcd(1)[1]] if directory == "etcd" else []
    node = start_node(*joined)

    async def main(pool):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(pool.wait_async("policy"), 0.2)

    before = threading.active_count()
    with towline.Pool(joined[-1] if joined else node.address, peer_timeout=3600) as pool:
        if directory == "frozen":
            node.freeze()
        asyncio.run(main(pool))
        eventually(lambda: threading.active_count() <= before)
        node.thaw()
        assert pool.publish("policy", {"w": torch.ones(2)}) == 1


def test_a_forked_child_is_refused_and_a_program_exits_with_awaits_pending(node):
    run_script(
        """
        import asyncio, os, sys, torch, towline

        pool, agent, gate = towline.Pool(sys.argv[1]), towline.Agent(), towline.Event()
        agent.expose("w", torch.ones(4))
        transfer = agent.connect(agent.address).read("w", torch.zeros(4), after=gate)
        if os.fork() == 0:
            try:
                asyncio.run(transfer)
            except towline.InvalidArgumentError as error:
                os._exit("parent" not in str(error))
            os._exit(1)
        assert os.wait()[1] == 0
        loop = asyncio.new_event_loop()
        tasks = [loop.create_task(pool.wait_async("absent")), loop.create_task(transfer)]
        loop.run_until_complete(asyncio.sleep(0.1))
        assert not any(task.done() for task in tasks)
        """,
        node.address,
    )
