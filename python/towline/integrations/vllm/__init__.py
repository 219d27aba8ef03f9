"""Gives vLLM a KV connector for prefill and decode, and a loader that reads from a pool."""

from vllm.model_executor.model_loader import register_model_loader

from ._connector import TowlineConnector
from ._loader import TowlineLoader

__all__ = ["TowlineConnector", "TowlineLoader", "register"]


def register() -> None:
    """Adds `--load-format towline`. vLLM calls this in each of its processes, as a plugin."""
    register_model_loader("towline")(TowlineLoader)
