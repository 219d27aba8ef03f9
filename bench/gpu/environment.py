"""Gives a part the device and the report that `check` has chosen. This needs no built Towline."""

import os

import torch

ON_GPU = os.environ.get("GPU_CHECK_DEVICE", "cuda") == "cuda"
DEVICE = torch.device("cuda:0" if ON_GPU else "cpu")


def write(text: str) -> None:
    """Adds lines to the output and to the report at once, so that a later hang cannot lose them."""
    print(text, flush=True)
    with open(os.environ.get("GPU_CHECK_REPORT", os.devnull), "a") as report:
        print(text, file=report)
