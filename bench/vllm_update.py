"""Measures the update of a two-rank vLLM engine, through Towline and in vLLM's own ways.

Without a GPU, vLLM can reload safetensors files, or apply the patches of its `sparse_disk` backend.
Both keep their files in /dev/shm here. One engine is Towline's and another is vLLM's. They take
turns, and their weights are compared after each update.
"""

import argparse
import contextlib
import importlib.metadata
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from figures import spread
from safetensors.torch import save_file
from vllm import LLM
from vllm.distributed import weight_transfer
from vllm.distributed.weight_transfer import sparse_disk_engine, sparse_nccl_engine

from towline.integrations.vllm import TowlineTrainerInitInfo

WARM_UP = 4  # The first updates plan, connect and fill the node's memory.


class Way(NamedTuple):
    name: str
    publish: Callable[[], object]
    update: Callable[[], object]
    bytes_read: Callable[[], int]


def make_model(layers: int) -> Any:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 16384}
    config = transformers.Qwen3Config(
        num_hidden_layers=layers, num_attention_heads=16, num_key_value_heads=4, **sizes
    )
    with torch.device("meta"):
        model = transformers.Qwen3ForCausalLM(config).bfloat16().requires_grad_(False)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.view(torch.int16).random_(0x3800, 0x3D00)
    return model


def train(model: Any, share: float) -> None:
    for parameter in model.parameters():
        bits = parameter.view(torch.int16).flatten()
        if share == 1:
            bits.add_(1)
        else:
            bits[torch.randint(len(bits), [int(len(bits) * share)])] += 1


def start_engine(folder: Path, backend: str, stack: contextlib.ExitStack) -> Any:
    engine = LLM(
        str(folder),
        skip_tokenizer_init=True,
        tensor_parallel_size=2,
        enforce_eager=True,
        max_model_len=256,
        kv_cache_memory_bytes=64 << 20,
        compilation_config={"custom_ops": ["none"]},
        weight_transfer_config={"backend": backend},
        worker_extension_cls="probe.Probe",
    )
    stack.callback(engine.llm_engine.engine_core.shutdown)
    return engine


def through_towline(model: Any, engine: Any, pool: str, delta: bool) -> Way:
    trainer = weight_transfer.WeightTransferTrainerFactory.trainer_init(
        TowlineTrainerInitInfo(pool, delta=delta, rank=0),
        client=weight_transfer.LLMWeightSyncClient(engine),
        source=weight_transfer.ModuleSource(model),
    )
    return Way(
        "Towline" if delta else "Towline, `delta=False`",
        trainer.publish,
        trainer.update_workers,
        lambda: int(max(engine.collective_rpc("bytes_received"))),
    )


def through_files(model: Any, engine: Any, folder: Path) -> Way:
    path = folder / "model.safetensors"
    return Way(
        "`reload_weights`",
        lambda: save_file(model.state_dict(), path),
        lambda: engine.collective_rpc("reload_weights"),
        lambda: path.stat().st_size,
    )


def through_patches(model: Any, engine: Any, folder: Path) -> Way:
    trainer = weight_transfer.WeightTransferTrainerFactory.trainer_init(
        sparse_disk_engine.SparseDiskTrainerInitInfo(str(folder), rank=0),
        client=weight_transfer.LLMWeightSyncClient(engine),
    )
    last = {name: each.flatten().clone() for name, each in model.named_parameters()}

    def patch(name: str, tensor: torch.Tensor) -> Any:
        now = tensor.flatten()
        # NumPy finds the changes several times faster than PyTorch does on one thread.
        differs = now.view(torch.int16).numpy() != last[name].view(torch.int16).numpy()
        indices = torch.from_numpy(differs.nonzero()[0])
        last[name][indices] = values = now[indices]
        return sparse_nccl_engine.SparseWeightPatch(
            name=name, indices=indices, values=values, full_shape=tuple(tensor.shape)
        )

    return Way(
        "`sparse_disk`",
        lambda: trainer.publish([patch(*each) for each in model.named_parameters()]),
        trainer.send_weights,
        lambda: int(sparse_disk_engine.patch_file(folder, trainer.version).stat().st_size),
    )


def seconds_of(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare(
    model: Any, engines: list[Any], share: float, ways: list[Way], samples: int
) -> list[str]:
    """Returns a row of the table for each way. The last is vLLM's own."""
    times: list[list[tuple[float, float]]] = [[] for _ in ways]
    for _ in range(WARM_UP + samples):
        train(model, share)
        for way, taken in zip(ways, times, strict=True):
            time.sleep(1.5)  # An engine's workers spin for a second after a call.
            taken.append((seconds_of(way.publish), seconds_of(way.update)))
        ours, theirs = (each.collective_rpc("compute_weight_checksums") for each in engines)
        assert ours == theirs, "the engines hold different weights"
    rows = []
    baseline = statistics.median(map(sum, times[-1][WARM_UP:]))
    for way, taken in zip(ways, times, strict=True):
        publishing, updating = map(list, zip(*taken[WARM_UP:], strict=True))
        whole = [sum(each) for each in taken[WARM_UP:]]
        cells = [
            f"{share:.0%}",
            way.name,
            *(spread(each, 1e3) for each in (publishing, updating, whole)),
        ]
        cells += [f"{baseline / statistics.median(whole):.2f}x", f"{way.bytes_read() / 1e6:.1f}"]
        rows.append(f"| {' | '.join(cells)} |")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench vllm", description=__doc__)
    parser.add_argument("--layers", type=int, default=4, help="of 90 MB each (default 4)")
    parser.add_argument("--samples", type=int, default=7, help="for each way (default 7)")
    arguments = parser.parse_args()
    if min(arguments.layers, arguments.samples) < 1:
        parser.error("--layers and --samples must be at least 1")
    model = make_model(arguments.layers)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
        model.save_pretrained(folder)
        (folder / "patches").mkdir()
        program = Path(__file__).parents[1] / ".venv/bin/towline"
        command = [str(program), "serve", "--listen", "127.0.0.1:0"]
        node = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(node.kill)
        assert node.stdout is not None
        pool = node.stdout.readline().split()[-1]
        ours, theirs = (start_engine(folder, each, stack) for each in ("towline", "sparse_disk"))

        rows = []
        files = through_files(model, theirs, folder)
        patches = through_patches(model, theirs, folder / "patches")
        for share, delta, own in [(0.01, True, patches), (1, True, files), (1, False, files)]:
            ways = [through_towline(model, ours, pool, delta), own]
            rows += compare(model, [ours, theirs], share, ways, arguments.samples)

    size = sum(each.nbytes for each in model.parameters())
    print(
        f"\nA bf16 Qwen3 of {size / 1e6:.0f} MB on two ranks of vLLM",
        importlib.metadata.version("vllm"),
    )
    print("\n| Changed | Way | Publish, ms | Update, ms | Both, ms | Speed-up | MB for a rank |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")
    print(
        "\nvLLM's ways are charged the file that each rank maps, and a rank may touch less of it."
    )


if __name__ == "__main__":
    main()
