"""Runs the example that trains with deltas, as a user would."""

import re

import pytest
import torch
from launching import torchrun


def shares_received(root, node, *arguments):
    """Runs two steps, and returns the percentage of its weights that a worker got in each."""
    example = root / "examples/train_with_deltas.py"
    printed = torchrun(example, "--pool", node.address, "--steps", "2", *arguments, ranks=4)
    updates = sorted(re.findall(r"step (\d): worker (\d) is bit-equal .*\(([\d.]+)%\)", printed))
    assert [each[:2] for each in updates] == [(step, rank) for step in "012" for rank in "01"]
    assert [float(share) for *_, share in updates[:2]] == [100, 100]
    return [float(share) for *_, share in updates[2:]], printed


def test_a_tiny_model(root, node, tmp_path):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "A": 1, "is": 2}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=64, num_hidden_layers=2, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(tmp_path)
    shares, _ = shares_received(root, node, "--model", tmp_path)
    assert all(0 < share < 10 for share in shares)


@pytest.mark.full
def test_smollm2(root, node):
    shares, printed = shares_received(root, node)
    assert all(0 < share < 3 for share in shares)
    assert printed.count("'A towline is a") == 6
