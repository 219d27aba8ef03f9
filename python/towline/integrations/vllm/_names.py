"""Gives a version's tensors the names that vLLM's models load them by."""

from typing import Any, NamedTuple

import torch

from ..._pool.pool import Weights

# Most of vLLM's models take the names of transformers' modules as well as those of a checkpoint.
# These take only the checkpoint's, so each pair maps the end of the first to that of the second.
_GRANITE = {
    ".block_sparse_moe.experts.gate_up_proj": ".block_sparse_moe.input_linear.weight",
    ".block_sparse_moe.experts.down_proj": ".block_sparse_moe.output_linear.weight",
    ".block_sparse_moe.router.weight": ".block_sparse_moe.router.layer.weight",
}
_ENDINGS = {
    "mixtral": {
        ".mlp.experts.gate_up_proj": ".block_sparse_moe.experts.w13",
        ".mlp.experts.down_proj": ".block_sparse_moe.experts.w2",
        ".mlp.gate.weight": ".block_sparse_moe.gate.weight",
    },
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "granitemoeshared": _GRANITE,
}


class Stored(NamedTuple):
    """A tensor as the pool has it."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]


def stored_tensors(weights: Weights, model_config: Any) -> dict[str, Stored]:
    """Returns the version's tensors by vLLM's names for them.

    Sorting keeps a layer's tensors together, so that vLLM can finish the layer and free them.
    """
    endings = _ENDINGS.get(model_config.hf_config.model_type, {})
    if model_config.using_transformers_backend():
        endings = {}

    def renamed(name: str) -> str:
        ending = next((each for each in endings if name.endswith(each)), None)
        return name if ending is None else name.removesuffix(ending) + endings[ending]

    return {renamed(name): Stored(name, *spec) for name, spec in sorted(weights.specs().items())}
