"""Prefills a prompt with GPT-2 in one process, and decodes it in another.

Each layer's keys and values leave as soon as they are made. The two caches differ in layout and
page size, and the tokens are compared with those that one process generates.
"""

import argparse
import multiprocessing
import sys
from multiprocessing.connection import Connection
from typing import Any

import torch
import transformers

import towline

PAGES, PAGE_SIZE = 64, 16


def load(name: str) -> tuple[Any, int, int]:
    """Returns the model, its number of heads and their size."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    return model, model.config.n_head, model.config.n_embd // model.config.n_head


def generate(model: Any, ids: torch.Tensor, count: int, past: Any = None) -> list[int]:
    options = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False}
    mask = torch.ones_like(ids)
    made = model.generate(ids, attention_mask=mask, cache=past, pad_token_id=0, **options)
    return list(made[0].tolist())


@torch.no_grad()
def prefill(name: str, prompt: torch.Tensor, decoder: Connection) -> None:
    model, heads, size = load(name)
    layers = torch.zeros(model.config.n_layer, 2, PAGES, PAGE_SIZE, heads, size)
    cache = towline.KvCache(towline.Agent(), layers, "kpthd")

    tokens = torch.arange(prompt.shape[1])
    # The pages are scattered, as an engine's allocator might leave them.
    pages = torch.randperm(PAGES)
    offer = cache.offer(pages, len(tokens), layerwise=True)
    decoder.send(offer.ticket)

    past = transformers.DynamicCache(config=model.config)
    update = past.update

    def update_and_announce(keys: Any, values: Any, layer: int, *more: Any, **named: Any) -> Any:
        made = torch.cat([keys, values]).transpose(1, 2)
        layers[layer][:, pages[tokens // PAGE_SIZE], tokens % PAGE_SIZE] = made
        offer.announce(layer)
        return update(keys, values, layer, *more, **named)

    past.update = update_and_announce
    decoder.send(generate(model, prompt, 1, past))
    offer.wait()  # The pages are free again.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a GPT-2's name or folder")
    parser.add_argument(
        "--prompt", default="The tug took up the slack, and the long line " * 3 + "of"
    )
    parser.add_argument("--tokens", type=int, default=20, help="to generate, at least 2")
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids
    model, heads, size = load(arguments.model)

    # The cache is one page, laid out as transformers wants it: [batch, heads, tokens, size].
    layers = torch.zeros(model.config.n_layer, 2, 1, heads, prompt.shape[1], size)
    cache = towline.KvCache(towline.Agent(listen=None), layers, "kphtd")

    context = multiprocessing.get_context("spawn")
    prefiller, theirs = context.Pipe()
    context.Process(target=prefill, args=(arguments.model, prompt, theirs)).start()
    theirs.close()
    pull = cache.pull(prefiller.recv(), pages=[0])
    past = transformers.DynamicCache(config=model.config)
    for index, (keys, values) in enumerate(layers):
        pull.layer(index).wait()
        past.update(keys, values, index)

    split = generate(model, torch.tensor([prefiller.recv()]), arguments.tokens - 1, past)
    print(tokenizer.decode(split))
    if split != generate(model, prompt, arguments.tokens):
        sys.exit("The tokens differ from one process's.")
    print(f"All {arguments.tokens} tokens are those that one process generates.")


if __name__ == "__main__":
    main()
