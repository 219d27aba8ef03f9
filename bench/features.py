"""Measures what urgency, preparing and checksums are worth, between two processes on this host."""

import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.connection import Connection

import torch

import towline

MIB = 1 << 20
WEIGHTS = 512 * MIB
PAGE = 4096


def own(backend: str, parent: Connection) -> None:
    agent = towline.Agent(backend=backend)
    agent.expose("weights", torch.ones(WEIGHTS, dtype=torch.uint8))
    agent.expose("kv", torch.ones(4096, PAGE, dtype=torch.uint8))
    parent.send(agent.address)
    parent.recv()


def seconds(start: Callable[[], towline.Transfer]) -> float:
    began = time.perf_counter()
    start().wait()
    return time.perf_counter() - began


def measure(peer: towline.Peer) -> dict[str, float]:
    weights = torch.zeros(WEIGHTS, dtype=torch.uint8)
    cache = torch.zeros(4096, PAGE, dtype=torch.uint8)
    rows = torch.randperm(4096)[:16]
    pull = peer.prepare_read("weights", weights)
    checked_pull = peer.prepare_read("weights", weights, checksum=True)
    urgent = peer.prepare_read("kv", cache, remote_rows=rows, local_rows=rows)
    in_turn = peer.prepare_read("kv", cache, remote_rows=rows, local_rows=rows, urgent=False)

    def unprepared() -> towline.Transfer:
        return peer.read("kv", cache, remote_rows=rows, local_rows=rows)

    def repeated(start: Callable[[], towline.Transfer]) -> float:
        return statistics.mean(seconds(start) for _ in range(200))

    def under_a_pull(read: towline.Prepared) -> float:
        pulling = pull.run()
        time.sleep(0.005)
        taken = seconds(read.run)
        pulling.wait()
        return taken

    cases: dict[str, Callable[[], float]] = {
        "pull": lambda: seconds(pull.run),
        "pull, with checksums": lambda: seconds(checked_pull.run),
        "KV read": lambda: repeated(unprepared),
        "KV read, prepared": lambda: repeated(urgent.run),
        "KV read under a pull": lambda: under_a_pull(urgent),
        "KV read under a pull, not urgent": lambda: under_a_pull(in_turn),
    }
    rounds = [{name: case() for name, case in cases.items()} for _ in range(22)][1:]
    if not (weights.all() and cache[rows].all()):
        raise SystemExit("wrong bytes")
    return {name: statistics.median(each[name] for each in rounds) for name in cases}


def main() -> None:
    context = multiprocessing.get_context("spawn")
    for backend in ("shm", "tcp"):
        ours, theirs = context.Pipe()
        owner = context.Process(target=own, args=(backend, theirs), daemon=True)
        owner.start()
        with towline.Agent(listen=None, backend=backend) as agent:
            peer = agent.connect(ours.recv())
            print(peer.route)
            for name, median in measure(peer).items():
                print(f"  {name:34}{median * 1e3:9.3f} ms")
        ours.send("done")
        owner.join()


if __name__ == "__main__":
    main()
