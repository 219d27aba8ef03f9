"""Describes the machine in the report, while the build runs. The argument is `card` or `peers`."""

import importlib
import importlib.metadata
import sys

import setting
import torch

from .environment import ON_GPU, write

PEERS = ["diffusers.hooks", "nixl", "safetensors.torch"]
LEGEND = (
    "Times are medians of seven, with their range. Speed is Towline's, as a multiple of the"
    " other's. CPU time is Towline's and then the other's, and includes CUDA's spinning waits."
    " Path has the route, and the counters for one run."
)


def describe_card() -> None:
    if ON_GPU and not torch.cuda.is_available():
        sys.exit(f"{sys.executable} has no PyTorch that finds a GPU; try --rehearse")
    found = {"card": torch.cuda.get_device_name() if ON_GPU else "none"} | setting.describe()
    write("\n" + "".join(f"- {name}: {value}\n" for name, value in found.items()) + f"\n{LEGEND}")


def describe_peers() -> None:
    """Imports each peer, which also caches and compiles its files before anything is timed."""
    lines = [""]
    for module in PEERS:
        package = module.partition(".")[0]
        try:
            importlib.import_module(module)
            lines.append(f"- {package}: {importlib.metadata.version(package)}")
        except Exception as error:
            lines.append(f"- {package} cannot be imported: {setting.last_line(str(error))}")
    write("\n".join(lines))


if __name__ == "__main__":
    {"card": describe_card, "peers": describe_peers}[sys.argv[1]]()
