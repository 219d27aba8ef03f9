"""Runs one rank of a group, whose ranks can be any mix of this program and ranks.cpp:

torchrun --nproc-per-node 3 examples/ranks.py
"""

import torch

import towline

with towline.Group.from_torch() as group:
    mine = torch.full((group.rank + 1,), float(group.rank))
    total = torch.tensor([group.rank])
    with group.round():  # An exception in here reaches every rank.
        gathered = torch.cat(group.all_gather(mine))
        group.all_reduce(total)
    print(f"rank {group.rank}: gathered {len(gathered)} values, sum {total.item()}\n", end="")
