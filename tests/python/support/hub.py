"""Gets real checkpoints from the Hugging Face Hub."""

import os

import huggingface_hub.errors
import pytest

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def downloaded(hub_id):
    """Returns the checkpoint's folder. Without a network the test skips, unless it is strict."""
    try:
        patterns = ["*.json", "*.txt", "model.safetensors"]
        return huggingface_hub.snapshot_download(hub_id, allow_patterns=patterns)
    except huggingface_hub.errors.LocalEntryNotFoundError:
        if "TOWLINE_TEST_STRICT" in os.environ:
            raise
        pytest.skip(f"cannot download {hub_id}")
