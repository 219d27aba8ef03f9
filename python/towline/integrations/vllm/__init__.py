"""Gives vLLM a KV connector for prefill and decode, and its weights and updates from a pool."""

from vllm.distributed import weight_transfer
from vllm.model_executor.model_loader import register_model_loader

from ._connector import TowlineConnector
from ._folder import model_folder
from ._loader import TowlineLoader
from ._receiver import TowlineWeightTransferEngine
from ._sender import TowlineTrainerInitInfo, TowlineTrainerWeightTransferEngine

__all__ = [
    "TowlineConnector",
    "TowlineLoader",
    "TowlineTrainerInitInfo",
    "TowlineTrainerWeightTransferEngine",
    "TowlineWeightTransferEngine",
    "model_folder",
    "register",
]

# A trainer loads no plugins, so importing this package is what registers the backend.
weight_transfer.WeightTransferEngineFactory.register_engine("towline", TowlineWeightTransferEngine)
weight_transfer.WeightTransferTrainerFactory.register_engine(
    "towline", TowlineTrainerWeightTransferEngine
)


def register() -> None:
    """Adds `--load-format towline`. vLLM calls this in each of its processes, as a plugin."""
    register_model_loader("towline")(TowlineLoader)
