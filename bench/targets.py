"""Lists the target that each row must meet."""

from typing import NamedTuple

from contenders import SHARED

# A row that is ahead of every peer also meets its target at this share of the bare limit's speed.
NEAR_LIMIT = 0.85
MOST_IDLE_SHARE = 0.01


class Target(NamedTuple):
    # This is a multiple of the fastest peer's speed.
    multiple: float
    limit: str | None


def target(path: str, ours: str, workload: str) -> Target:
    scattered = workload.startswith(("pages", "kv", "many"))
    if workload == "ping":
        return Target(1, None)
    if path == "tcp":
        return Target(2.5 if scattered else 1.5, "bare sockets")
    if ours == SHARED:
        return Target(4 if scattered else 3, "memcpy")
    return Target(4 if scattered else 1.5, "process_vm_readv")
