"""Measures transfers between two processes on this host, with a GPU at either end or at both."""

import itertools
from collections.abc import Iterator
from functools import cache, partial

from workloads import KIB

import towline

from .ends import MOVED_BYTES, Cache, NixlEnd, Owner, RemoteEnd
from .table import Row, run_part
from .timing import Sampler, Trial, race

WHOLE = Cache()
GRANT_NUMBERS = itertools.count()
DEVICE_COPY = "A contiguous device copy"


def transfer(
    owner: RemoteEnd,
    backend: str,
    cache: Cache = WHOLE,
    *,
    from_device: bool = True,
    to_device: bool = True,
    is_write: bool = False,
    is_prepared: bool = False,
) -> Trial:
    """Returns a read from the owner, or a write to it, with a grant and an agent of its own."""
    name, work = f"grant {next(GRANT_NUMBERS)}", cache.workload()
    remote, local = work.remote_rows, work.local_rows
    owner("expose", name, cache, to_device if is_write else from_device, is_write)
    agent = towline.Agent(None, backend)
    peer = agent.connect(owner("address"))
    trial = partial(Trial, route=lambda: peer.route, counters=agent.stats, processes=[owner.pid])
    if is_write:
        source = cache.source(from_device)
        write = partial(peer.write, name, source, remote_rows=remote, local_rows=local)
        wipe, check = partial(owner, "wipe", name), partial(owner, "check", name)
        return trial(lambda: write().wait(), wipe, check)
    into = cache.zeros(to_device)
    read = partial(peer.read, name, into, remote_rows=remote, local_rows=local)
    if is_prepared:
        read = partial(peer.prepare_read(name, into, remote_rows=remote, local_rows=local).run)
    return trial(lambda: read().wait(), into.zero_, cache.checker(into))


def device_copy() -> Trial:
    source, into = WHOLE.source(on_device=True), WHOLE.zeros(on_device=True)
    return Trial(lambda: into.copy_(source), into.zero_, WHOLE.checker(into))


def scattered_pages() -> Iterator[Row]:
    owner, nixl_owner, nixl_reader = RemoteEnd(Owner), RemoteEnd(NixlEnd), RemoteEnd(NixlEnd)
    with owner, nixl_owner, nixl_reader:

        @cache
        def start_nixl() -> None:
            nixl_owner("start", "owner")
            nixl_reader("start", "reader")

        def nixl(pages: Cache) -> Sampler:
            start_nixl()
            nixl_reader("connect", pages, *nixl_owner("serve", pages), nixl_owner.pid)
            return partial(nixl_reader, "sample", pages)

        for size in (32, 4):
            pages = Cache(size * KIB)
            planned, prepared, theirs, limit = race(
                {
                    "Planned": partial(transfer, owner, "shm", pages),
                    "Prepared": partial(transfer, owner, "shm", pages, is_prepared=True),
                    "NIXL": partial(nixl, pages),
                    DEVICE_COPY: device_copy,
                }
            )
            for how, ours in [("planned at each read", planned), ("prepared", prepared)]:
                work = f"Pages of {size} KiB, {how}"
                yield Row(work, MOVED_BYTES, ours, theirs, 3, is_other_a_peer=True)
                yield Row(work, MOVED_BYTES, ours, limit, 0.5)


def over_tcp() -> Iterator[Row]:
    owner = RemoteEnd(Owner)
    with owner:
        for verb, is_write in [("Read", False), ("Write", True)]:
            move = partial(transfer, owner, "tcp", is_write=is_write)
            host, *others = race(
                {
                    "Host to host": partial(move, from_device=False, to_device=False),
                    "GPU to GPU": move,
                    "GPU to host": partial(move, to_device=False),
                    "host to GPU": partial(move, from_device=False),
                }
            )
            yield from (
                Row(f"{verb}, {ours.name}", MOVED_BYTES, ours, host, 0.9) for ours in others
            )


def sharing() -> Iterator[Row]:
    expandable = partial(RemoteEnd, Owner, PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    # A tensor seldom fills its segments, and by default a part of one is not shared.
    plain, wary, trusting = RemoteEnd(Owner), expandable(), expandable(TOWLINE_GPU_PATH="any_ipc")
    with plain, wary, trusting:
        for what, moved in [("A whole tensor", WHOLE), ("Pages of 32 KiB", Cache(32 * KIB))]:
            move = partial(transfer, backend="shm", cache=moved)
            read, *others = race(
                {
                    "A read from `cudaMalloc` memory": partial(move, plain),
                    "written": partial(move, plain, is_write=True),
                    "read from expandable segments": partial(move, wary),
                    "read from them with `any_ipc`": partial(move, trusting),
                    "written to them with `any_ipc`": partial(move, trusting, is_write=True),
                }
            )
            yield from (Row(f"{what}, {ours.name}", MOVED_BYTES, ours, read) for ours in others)


if __name__ == "__main__":
    run_part(
        {
            "pages": ("Scattered pages between processes", scattered_pages),
            "tcp": ("A GPU's bytes over `tcp`", over_tcp),
            "sharing": ("Writes and expandable segments between processes", sharing),
        }
    )
