"""Generates text with a language model that streams block by block from a pool node.

A `towline serve` process holds the checkpoint. A second process gets the model and its tokenizer
from there, and answers with two blocks in memory. Its logits are compared with those of the whole
model, run here.
"""

import argparse
import contextlib
import multiprocessing
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub.errors
import torch
import transformers

import towline

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MIB = 2**20
# The streaming process may take this much beyond its slots and the weights outside its blocks.
ALLOWANCE = 64 * MIB


def download() -> str:
    print(f"Fetching {MODEL}, unless it is in the Hugging Face cache.", flush=True)
    files = ["*config.json", "model.safetensors", "tokenizer.json", "special_tokens_map.json"]
    try:
        folder: str = huggingface_hub.snapshot_download(MODEL, allow_patterns=files)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        sys.exit(
            f"Cannot download {MODEL}: there seems to be no network.\n"
            "Pass a folder that holds its config, tokenizer and safetensors: ./dev demo FOLDER"
        )
    return folder


@contextlib.contextmanager
def pool_node(folder: str) -> Iterator[str]:
    """Runs `towline serve`, and yields its address."""
    towline_command = Path(sysconfig.get_path("scripts"), "towline")
    command = [str(towline_command), "serve", f"model={folder}", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as node:
        try:
            assert node.stdout is not None
            ready = node.stdout.readline()
            if not ready:
                sys.exit(1)  # The node has said why.
            yield ready.split()[-1]
        finally:
            node.terminate()


def memory(field: str) -> int:
    """Returns a size from this process's status file, in bytes."""
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def generate(model: Any, tokenizer: Any, prompt: str, tokens: int) -> tuple[str, torch.Tensor]:
    """Returns the greedy answer, and the logits at each step."""
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    result = model.generate(
        **inputs,
        max_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    answer = result.sequences[0, inputs["input_ids"].shape[1] :]
    return tokenizer.decode(answer, skip_special_tokens=True), torch.cat(result.logits)


def run_streamed(address: str, prompt: str, tokens: int) -> dict[str, Any]:
    transformers.logging.disable_progress_bar()
    pool = towline.Pool(address)
    tokenizer = towline.from_pretrained(transformers.AutoTokenizer, pool["model"])
    config = towline.from_pretrained(transformers.AutoConfig, pool["model"])
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[
        type(config)
    ]  # This imports the model's code, which is not counted.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before = memory("VmRSS")

    model = towline.from_pretrained(transformers.AutoModelForCausalLM, pool["model"])
    answer, logits = generate(model, tokenizer, prompt, tokens)

    return {
        # The node's pages count as resident here too once they are mapped, but they are not a copy.
        "growth": memory("VmHWM") - memory("RssShmem") - before,
        "answer": answer,
        "logits": logits.float().numpy(),
        "backend": pool.backend,
        **pool.agent.stats(),
        **towline.streamer_of(model).stats(),
    }


def report(run: dict[str, Any], whole_bytes: int) -> None:
    weights = run["resident_bytes"] + run["slots"] * run["slot_bytes"]
    rate = run["bytes_fetched"] / run["transfer_seconds"] / 1e9
    print(f"backend             {run['backend']}")
    print(f"fetched             {run['bytes_fetched'] / 1e9:.2f} GB at {rate:.2f} GB/s")
    print(f"registrations       {run['registrations']}")
    print(f"stalled             {run['stall_seconds']:.2f} s over {run['fetches']} blocks")
    print(
        f"peak weight memory  {weights / MIB:.0f} MiB of the model's {whole_bytes / MIB:.0f}: "
        f"{run['slots']} slots of {run['slot_bytes'] / MIB:.0f}, "
        f"and {run['resident_bytes'] / MIB:.0f} outside the blocks"
    )
    print(
        f"process grew by     {run['growth'] / MIB:.0f} MiB "
        f"(the bound is {(weights + ALLOWANCE) / MIB:.0f})"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", help=f"a Hugging Face folder; by default {MODEL}")
    parser.add_argument("--prompt", default="What is a towline used for?")
    parser.add_argument("--tokens", type=int, default=60)
    arguments = parser.parse_args()
    folder = arguments.folder or download()
    transformers.logging.disable_progress_bar()

    with pool_node(folder) as address:
        print(f"A pool node at {address} holds {arguments.folder or MODEL}.")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as second:
            run = second.submit(run_streamed, address, arguments.prompt, arguments.tokens).result()
    print(f"A second process streamed it, and answered {arguments.prompt!r}:\n\n{run['answer']}\n")

    resident = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    _, logits = generate(resident, tokenizer, arguments.prompt, arguments.tokens)
    equal = logits.float().numpy().tobytes() == run["logits"].tobytes()
    print(f"logits              {'equal' if equal else 'DIFFERENT FROM'} the resident model's")
    report(run, sum(parameter.nbytes for parameter in resident.parameters()))
    return 0 if equal else 1


if __name__ == "__main__":
    sys.exit(main())
