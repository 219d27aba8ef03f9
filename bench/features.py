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
GAP = 0.003  # This many seconds pass between the small reads that run during a pull.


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


def measure(peer: towline.Peer) -> dict[str, list[float]]:
    weights = torch.zeros(WEIGHTS, dtype=torch.uint8)
    cache = torch.zeros(4096, PAGE, dtype=torch.uint8)
    rows = torch.randperm(4096)[:16]
    pull = peer.prepare_read("weights", weights)
    checked_pull = peer.prepare_read("weights", weights, checksum=True)
    urgent = peer.prepare_read("kv", cache, remote_rows=rows, local_rows=rows)
    in_turn = peer.prepare_read("kv", cache, remote_rows=rows, local_rows=rows, urgent=False)

    def unprepared() -> towline.Transfer:
        return peer.read("kv", cache, remote_rows=rows, local_rows=rows)

    def under_a_pull(read: towline.Prepared) -> list[float]:
        pulling = pull.run()
        taken = []
        time.sleep(GAP)
        while not pulling.done():
            taken.append(seconds(read.run))
            time.sleep(GAP)
        return taken

    cases: dict[str, Callable[[], list[float]]] = {
        "pull": lambda: [seconds(pull.run)],
        "pull, with checksums": lambda: [seconds(checked_pull.run)],
        "KV read": lambda: [seconds(unprepared) for _ in range(200)],
        "KV read, prepared": lambda: [seconds(urgent.run) for _ in range(200)],
        "KV read under a pull": lambda: under_a_pull(urgent),
        "KV read under a pull, not urgent": lambda: under_a_pull(in_turn),
    }
    rounds = [{name: case() for name, case in cases.items()} for _ in range(22)][1:]
    if not (weights.all() and cache[rows].all()):
        raise SystemExit("wrong bytes")
    return {name: [sample for each in rounds for sample in each[name]] for name in cases}


def main() -> None:
    context = multiprocessing.get_context("spawn")
    for backend in ("shm", "tcp"):
        ours, theirs = context.Pipe()
        owner = context.Process(target=own, args=(backend, theirs), daemon=True)
        owner.start()
        with towline.Agent(listen=None, backend=backend) as agent:
            peer = agent.connect(ours.recv())
            print(peer.route)
            for name, samples in measure(peer).items():
                deciles = [1e3 * cut for cut in statistics.quantiles(samples, n=10)]
                print(f"  {name:34}{deciles[4]:9.3f} ms, 90% within {deciles[8]:9.3f}")
        ours.send("done")
        owner.join()


if __name__ == "__main__":
    main()
