"""Holds the programs that check a Towline which pip has installed."""

import subprocess

MAIN_JOB = """
import copy, subprocess, sys, torch, towline
from pathlib import Path
assert Path(towline.__file__).is_relative_to(sys.prefix)
resident = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
towline.save(resident.state_dict(), "m")
serve = [f"{sys.prefix}/bin/towline", "serve", "m=m", "--listen", "127.0.0.1:0"]
with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as node:
    try:
        model, x = copy.deepcopy(resident).to("meta"), torch.randn(64)
        towline.offload(model, source=towline.Pool(node.stdout.readline().split()[-1])["m"])
        assert torch.equal(model(x), resident(x))
    finally:
        node.kill()
print(torch.__version__)
"""

# The oldest PyTorch reports neither of these edits.
EDITS = """
import copy, torch, towline
resident = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3)))
model, x = copy.deepcopy(resident), torch.randn(4)
towline.offload(model)
for each in (model, resident):
    each[1].register_forward_pre_hook(lambda own, _: own.weight.data.mul_(2) is None or None)
for _ in range(3):
    assert torch.equal(model(x), resident(x))
    for each in (model, resident):
        each[0].bias.data.add_(1)
"""


def run(*command, **how):
    return subprocess.check_output(command, text=True, **how)
