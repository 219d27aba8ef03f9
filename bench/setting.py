"""Prepares a run: installs the peers' packages, isolates its network, and describes it."""

import importlib.metadata
import os
import platform
import re
import socket
import subprocess
import sys
from pathlib import Path

import torch

ISOLATED = "TOWLINE_BENCH_ISOLATED"
PACKAGES = {"NIXL": ["nixl", "nixl-cu13"], "Mooncake": ["mooncake-transfer-engine-non-cuda"]}


def last_line(output: str) -> str:
    return output.strip().rpartition("\n")[2]


def install_peers(folder: Path) -> dict[str, str]:
    """Gives each peer a folder of its own, and returns why any is missing."""
    missing = {}
    for peer, packages in PACKAGES.items():
        if (folder / peer).exists():
            continue
        print(f"installing {peer} into {folder / peer}", file=sys.stderr)
        pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", "--no-deps"]
        done = subprocess.run(
            [*pip, "--target", folder / peer, *packages], capture_output=True, text=True
        )
        if done.returncode != 0:
            missing[peer] = f"pip cannot install it: {last_line(done.stderr)}"
    return missing


def is_isolated() -> bool:
    # On some kernels every new namespace also has tunnel devices, which are down.
    return ISOLATED in os.environ or [name for _, name in socket.if_nameindex()] == ["lo"]


def isolate() -> str:
    """Restarts this program where there is only loopback. It returns only to say why it cannot.

    Mooncake listens on every interface, and takes no token.
    """
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"']
    try:
        trial = subprocess.run([*command, "sh", "true"], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    if trial.returncode != 0:
        return last_line(trial.stderr)
    os.environ[ISOLATED] = "1"
    os.execvp(command[0], [*command, "sh", sys.executable, *sys.orig_argv[1:]])


def prepare(folder: Path) -> dict[str, str]:
    """Makes the peers importable, and returns why any cannot take part."""
    if is_isolated():
        missing = {peer: "it is not installed" for peer in PACKAGES if not (folder / peer).exists()}
        missing |= {peer: os.environ.get(f"NO_{peer}", why) for peer, why in missing.items()}
    else:
        os.environ.update({f"NO_{peer}": why for peer, why in install_peers(folder).items()})
        missing = dict.fromkeys(PACKAGES, f"it needs a network namespace: {isolate()}")
    sys.path += [str(folder / peer) for peer in PACKAGES]
    return missing


def describe() -> dict[str, str]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {
        "processor": model[1] if model else platform.machine(),
        "cores": str(len(os.sched_getaffinity(0))),
        "Linux": platform.release().partition("-")[0],
        "PyTorch": torch.__version__,
    }
    for peer, packages in PACKAGES.items():
        for installed in importlib.metadata.distributions(name=packages[0]):
            found[peer] = installed.version
    return found
