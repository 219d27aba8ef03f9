"""Two ranks train a small Llama with FSDP2, and three tensor-parallel workers follow each step.

    towline serve &
    torchrun --nproc-per-node=5 examples/update_workers.py

The workers' tensors have other names, shapes and dtypes than the trainers'. Each step is checked
against the weights that PyTorch gathers.
"""

import argparse

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import towline
from towline import Fused, Slice

TRAINERS, WORKERS = 2, 3
LAYERS, WIDTH, HEADS, KV_HEADS, INNER, WORDS = 2, 48, 6, 1, 101, 257
Named = dict[str, torch.Tensor]


def train(pool: towline.Pool, mesh: DeviceMesh, steps: int) -> None:
    import transformers

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=WIDTH,
        intermediate_size=INNER,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
    )
    model = transformers.LlamaForCausalLM(config)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    trainers = towline.Group.from_torch(mesh.get_group())
    for _ in range(steps):
        tokens = torch.randint(WORDS, (TRAINERS, 4, 16))[trainers.rank]
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        version = pool.publish("policy", model.state_dict(), group=trainers, keep=2)

        gathered = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
        dist.broadcast_object_list([version, gathered], src=0)


def slices_for(rank: int) -> dict[str, Slice | Fused | str]:
    def rows(name: str, heads: int | None = None) -> Slice:
        return Slice(f"{name}.weight").split(0, rank, WORKERS, heads=heads)

    def columns(name: str) -> Slice:
        return Slice(f"{name}.weight").split(1, rank, WORKERS)

    slices: dict[str, Slice | Fused | str] = {
        "words": rows("model.embed_tokens"),
        "norm": "model.norm.weight",
        "head": rows("lm_head"),
    }
    for layer in range(LAYERS):
        theirs = f"model.layers.{layer}"
        attention, mlp = f"{theirs}.self_attn", f"{theirs}.mlp"
        slices |= {
            f"h.{layer}.norms": Fused(
                f"{theirs}.input_layernorm.weight", f"{theirs}.post_attention_layernorm.weight"
            ),
            f"h.{layer}.qkv": Fused(
                rows(f"{attention}.q_proj", HEADS),
                rows(f"{attention}.k_proj", KV_HEADS),
                rows(f"{attention}.v_proj", KV_HEADS),
            ),
            f"h.{layer}.out": columns(f"{attention}.o_proj"),
            f"h.{layer}.gate_up": Fused(rows(f"{mlp}.gate_proj"), rows(f"{mlp}.up_proj")),
            f"h.{layer}.down": columns(f"{mlp}.down_proj"),
        }
    return slices


def cut_by_pytorch(whole: Named, rank: int) -> Named:
    """Returns the tensors that a worker should have, from the gathered weights."""

    def part(name: str, dim: int | None = 0) -> torch.Tensor:
        tensor = whole[f"{name}.weight"]
        return tensor if dim is None else tensor.chunk(WORKERS, dim)[rank]

    cut = {"words": part("model.embed_tokens"), "head": part("lm_head")}
    for layer in range(LAYERS):
        theirs = f"model.layers.{layer}"
        norms = (part(f"{theirs}.{kind}_layernorm", None) for kind in ("input", "post_attention"))
        shared_head = (part(f"{theirs}.self_attn.{kind}_proj", None) for kind in "kv")
        halves = [part(f"{theirs}.mlp.{kind}_proj") for kind in ("gate", "up")]
        cut |= {
            f"h.{layer}.norms": torch.cat([*norms]),
            f"h.{layer}.qkv": torch.cat([part(f"{theirs}.self_attn.q_proj"), *shared_head]),
            f"h.{layer}.out": part(f"{theirs}.self_attn.o_proj", 1),
            f"h.{layer}.gate_up": torch.cat(halves),
            f"h.{layer}.down": part(f"{theirs}.mlp.down_proj", 1),
        }
    return cut | {"norm": part("model.norm", None)}


def make_worker(rank: int, dtype: torch.dtype) -> Named:
    words, inner = (len(torch.arange(size).chunk(WORKERS)[rank]) for size in (WORDS, INNER))
    shapes = {"words": [words, WIDTH], "norm": [WIDTH], "head": [words, WIDTH]}
    for layer in range(LAYERS):
        shapes |= {
            f"h.{layer}.norms": [2 * WIDTH],
            f"h.{layer}.qkv": [WIDTH // WORKERS + 2 * WIDTH // HEADS, WIDTH],
            f"h.{layer}.out": [WIDTH, WIDTH // WORKERS],
            f"h.{layer}.gate_up": [2 * inner, WIDTH],
            f"h.{layer}.down": [WIDTH, inner],
        }
    return {name: torch.zeros(shape, dtype=dtype) for name, shape in shapes.items()}


def follow(pool: towline.Pool, rank: int, steps: int, version: int) -> None:
    dtype = (torch.float32, torch.bfloat16, torch.float16)[rank]
    model = make_worker(rank, dtype)
    reloader = towline.Reloader(model, slices=slices_for(rank), cast=True)
    for _ in range(steps):
        version = reloader.reload(pool.wait("policy", after=version))

        told: list[object] = [None, None]
        dist.broadcast_object_list(told, src=0)
        assert told[0] == version
        assert isinstance(told[1], dict)
        expected = cut_by_pytorch(told[1], rank)
        assert all(torch.equal(model[name], expected[name].to(dtype)) for name in model)
        received = reloader.progress()["bytes_loaded"]
        print(f"worker {rank}: version {version} is bit-equal, {received} bytes\n", end="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--pool", default="127.0.0.1:7700")
    parser.add_argument("--steps", type=int, default=3)
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    if dist.get_world_size() != TRAINERS + WORKERS:
        parser.error(f"it takes {TRAINERS + WORKERS} ranks")
    with towline.Pool(arguments.pool) as pool:
        earlier = pool["policy"].version if "policy" in pool else 0
        dist.barrier()
        mesh = DeviceMesh("cpu", list(range(TRAINERS)))
        if dist.get_rank() < TRAINERS:
            train(pool, mesh, arguments.steps)
        else:
            follow(pool, dist.get_rank() - TRAINERS, arguments.steps, earlier)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
