"""Measures the time to a streamed model's first token, beside accelerate's offloading."""

import gc
import logging
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from figures import spread
from network import COMMAND, started

import towline

KIND = transformers.AutoModelForCausalLM
PROMPT = torch.arange(8)[None]


def save_model(folder: Path, layers: int) -> None:
    """Makes random weights in the shape of SmolLM2-135M, except for the number of layers."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    KIND.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def first_token_row(folder: Path, address: str, dtype: torch.dtype, samples: int) -> None:
    # accelerate keeps the same tensors resident, and reads the blocks from the checkpoint's file.
    outside = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    placed = dict.fromkeys(outside, "cpu") | {"model.layers": "disk"}
    pool = towline.Pool(address)
    loaders: dict[str, Callable[[], Any]] = {
        "pool": lambda: towline.from_pretrained(KIND, pool["model"], dtype=dtype),
        "folder": lambda: towline.from_pretrained(KIND, folder, dtype=dtype),
        "accelerate": lambda: KIND.from_pretrained(
            folder, dtype=dtype, device_map=dict(placed), offload_folder=folder.parent / "spill"
        ),
        "resident": lambda: KIND.from_pretrained(folder, dtype=dtype),
    }
    times: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(samples + 1):  # The first round imports the code and warms the caches.
        outputs = []
        for name, load in loaders.items():
            gc.collect()
            began = time.perf_counter()
            with torch.no_grad():
                outputs.append(load()(PROMPT, logits_to_keep=1).logits)
            times[name].append(time.perf_counter() - began)
        if not all(torch.equal(output, outputs[-1]) for output in outputs):
            sys.exit("a first token's logits differ from the resident model's")
    ratios = [a / b for a, b in zip(times["accelerate"], times["pool"], strict=True)]
    cells = [spread(each[1:], 1e3) for each in times.values()]
    name = str(dtype).removeprefix("torch.")
    print(f"| {name} | {' | '.join(cells)} | {statistics.median(ratios[1:]):.2f} |", flush=True)


def first_token_table(layers: int, samples: int) -> None:
    transformers.logging.disable_progress_bar()
    logging.getLogger("accelerate").setLevel(logging.ERROR)
    print("\n| Loaded as | From a pool, ms | From the folder | accelerate | Resident ", end="")
    print(f"| Times sooner than accelerate |\n{'|---' * 6}|")
    with tempfile.TemporaryDirectory() as scratch:
        save_model(folder := Path(scratch, "model"), layers)
        serve = [str(COMMAND), "serve", f"model={folder}", "--listen", "127.0.0.1:0"]
        with started(serve) as (_, address):
            for dtype in (torch.bfloat16, torch.float32):
                first_token_row(folder, address, dtype, samples)
