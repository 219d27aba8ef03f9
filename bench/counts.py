"""Counts what would limit a real NIC: registrations, doorbells, completions and instructions.

`verbs` runs on the modelled fabric, mostly on its null host, which moves nothing.
The tests hold the same counts on Soft-RoCE.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import WORKLOADS, Tensors, Workload

import towline


def transfer(backend: str, work: Workload, source: Tensors, into: Tensors) -> list[dict[str, int]]:
    """Returns the owner's and the reader's counts for a first read, and then for a repeat."""
    counted: list[dict[str, int]] = []
    with towline.Agent(backend=backend) as owner, towline.Agent(backend=backend) as reader:
        owner.expose("w", source)
        peer = reader.connect(owner.address)
        for _ in range(2):
            before = [owner.stats(), reader.stats()]
            peer.read("w", into, remote_rows=work.remote_rows, local_rows=work.local_rows).wait()
            for agent, earlier in zip([owner, reader], before, strict=True):
                counted.append({name: n - earlier[name] for name, n in agent.stats().items()})
    return counted


def instructions(program: Path, mode: str, reads: int) -> tuple[int, int]:
    """Returns the instructions of all threads but the device's, and the work requests made."""
    with tempfile.NamedTemporaryFile() as profile:
        callgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={profile.name}"]
        callgrind += [f"--toggle-collect=*fabric*::{name}(*" for name in ("post_null", "poll_null")]
        done = subprocess.run(
            [*callgrind, "--collect-atstart=yes", program, mode, str(reads)],
            capture_output=True,
            text=True,
            check=True,
        )
    return int(re.findall(r"Collected : (\d+)", done.stderr)[0]), int(done.stdout)


def main() -> None:
    build = Path(sys.argv[1])
    if "TOWLINE_FABRIC_HOST" not in os.environ:
        os.environ.update(LD_LIBRARY_PATH=str(build / "fabric"), TOWLINE_FABRIC_HOST="null")
        os.execv(sys.executable, [sys.executable, *sys.argv])

    model, many = WORKLOADS["model"](), WORKLOADS["many"]()
    for name, work, packed in [
        ("many, unpacked", many, False),
        ("a packed model (target: 1 on each side)", model, True),
    ]:
        source, into = (
            towline.Arena.pack(work.buffers()) if packed else work.buffers() for _ in range(2)
        )
        for backend in ("verbs", "ucx"):
            counts = [each["registrations"] for each in transfer(backend, work, source, into)]
            print(
                f"Registrations for {name}, on {backend}: {counts[0]} at the owner and",
                f"{counts[1]} at the reader; {sum(counts[2:])} on a repeat",
            )

    pages = WORKLOADS["pages16k"]()
    counted = transfer("verbs", pages, pages.buffers(), pages.buffers())[-1]
    for name in ("doorbells", "completions"):
        each = counted["work_requests"] / counted[name]
        print(f"Work requests for each of the {name} (target: at least 16): {each:.1f}")

    # The programs below choose their own modelled hosts.
    del os.environ["TOWLINE_FABRIC_HOST"]
    for mode, target in [("prepared", 150), ("planned", 250)]:
        few, more = (instructions(build / "bin/work_requests", mode, reads) for reads in (2, 22))
        each = (more[0] - few[0]) / (more[1] - few[1])
        print(f"Instructions for each work request, {mode} (target: at most {target}): {each:.0f}")
    sys.stdout.flush()
    subprocess.run([build / "bin/fabric_counts"], check=True)


if __name__ == "__main__":
    main()
