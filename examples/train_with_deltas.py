"""Two FSDP2 ranks train SmolLM2, and two workers get only what each step has changed.

    towline serve &
    torchrun --nproc-per-node=4 examples/train_with_deltas.py

The trainers have rows of fp32 master weights, and publish them as bf16. The workers are tensor
parallel: each has half of the rows or columns of every MLP, and they generate together. After each
step, they are checked against the weights that PyTorch gathers from the trainers.
"""

import argparse
import hashlib
import time

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import towline

TRAINERS, WORKERS = [0, 1], [2, 3]
LESSONS = [
    "A towline is a rope or a cable with which one vessel pulls another through the water.",
    "A tug is a small and powerful boat that moves ships in and out of a harbour.",
    "A barge has a flat bottom, and carries heavy goods along rivers and canals.",
    "A bollard is a short, thick post on a quay, to which a ship's ropes are tied.",
    "A towpath runs beside a canal, and horses once walked along it to pull the boats.",
]


def digest(model: torch.nn.Module) -> str:
    """Returns a hash of every bit of the model as bf16. All of its ranks must call this."""
    bits = hashlib.sha256()
    for tensor in model.state_dict().values():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        bits.update(whole.bfloat16().view(torch.int16).numpy().tobytes())
    return bits.hexdigest()


def train(pool: towline.Pool, mesh: DeviceMesh, source: str, steps: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).train()
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
    trainers = towline.Group.from_torch(mesh.get_group())
    for step in range(steps + 1):
        if step > 0:
            lesson = LESSONS[(step * trainers.size + trainers.rank) % len(LESSONS)]
            tokens = tokenizer(lesson, return_tensors="pt").input_ids
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        tags = {"step": str(step), "sha256": digest(model)}
        dist.barrier()  # The workers are idle from here on, so that they do not affect the time.

        began = time.perf_counter()
        pool.publish(
            "smollm2",
            model.state_dict(),
            group=trainers,
            dtype=torch.bfloat16,
            delta=True,
            keep=2,
            tags=tags,
        )

        if trainers.rank == 0:
            print(f"step {step}: published in {time.perf_counter() - began:.3f} s\n", end="")
        dist.barrier()


def serve(pool: towline.Pool, mesh: DeviceMesh, source: str, steps: int, version: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    prompt = tokenizer("A towline is", return_tensors="pt")
    config = transformers.AutoConfig.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for layer in model.model.layers:
        halves = dict.fromkeys(["gate_proj", "up_proj"], ColwiseParallel())
        parallelize_module(layer.mlp, mesh, {**halves, "down_proj": RowwiseParallel()})
    mine = (each.to_local() if isinstance(each, DTensor) else each for each in model.parameters())
    size = sum(tensor.nbytes for tensor in mine)
    reloader = towline.Reloader(model)
    for _ in range(steps + 1):
        dist.barrier()
        weights = pool.wait("smollm2", after=version)
        began = time.perf_counter()
        version = reloader.reload(weights)
        seconds, received = time.perf_counter() - began, reloader.progress()["bytes_loaded"]
        dist.barrier()

        assert digest(model) == weights.tags["sha256"], "the workers differ from the trainers"
        text = tokenizer.decode(model.generate(**prompt, max_new_tokens=6, do_sample=False)[0])
        print(
            f"step {weights.tags['step']}: worker {mesh.get_local_rank()} is bit-equal after "
            f"{received:,} bytes ({received / size:.2%}) in {seconds:.3f} s: {text!r}\n",
            end="",
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pool", default="127.0.0.1:7700")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    dist.init_process_group("gloo")
    if dist.get_world_size() != len(TRAINERS + WORKERS):
        parser.error(f"it takes {len(TRAINERS + WORKERS)} ranks")
    trainers, workers = DeviceMesh("cpu", TRAINERS), DeviceMesh("cpu", WORKERS)
    with towline.Pool(arguments.pool) as pool:
        if dist.get_rank() in TRAINERS:
            train(pool, trainers, arguments.model, arguments.steps)
        else:
            earlier = pool["smollm2"].version if "smollm2" in pool else 0
            serve(pool, workers, arguments.model, arguments.steps, earlier)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
