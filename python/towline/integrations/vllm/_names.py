"""Gives a version's tensors the names that vLLM's models load them by."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..._pool.pool import Weights
from ..._storage.slices import Slice

# Most of vLLM's models take the names of transformers' modules as well as those of a checkpoint.
# These take only the checkpoint's, so each pair maps the end of the first to that of the second.
_GRANITE = {
    ".block_sparse_moe.experts.gate_up_proj": ".block_sparse_moe.input_linear.weight",
    ".block_sparse_moe.experts.down_proj": ".block_sparse_moe.output_linear.weight",
    ".block_sparse_moe.router.weight": ".block_sparse_moe.router.layer.weight",
}
_MIXTRAL = {
    ".mlp.experts.gate_up_proj": ".block_sparse_moe.experts.w13",
    ".mlp.experts.down_proj": ".block_sparse_moe.experts.w2",
    ".mlp.gate.weight": ".block_sparse_moe.gate.weight",
    ".mlp.e_score_correction_bias": ".block_sparse_moe.e_score_correction_bias",
}
_ENDINGS = {
    "mixtral": _MIXTRAL,
    "minimax_m2": _MIXTRAL,
    "lfm2_moe": {".experts.gate_up_proj": ".experts.w13", ".experts.down_proj": ".experts.w2"},
    "granitemoe": _GRANITE,
    "granitemoehybrid": _GRANITE,
    "granitemoeshared": _GRANITE,
}
# These take only a checkpoint's separate matrices for each expert.
_UNFUSED = ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa")
_MATRICES = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class Stored(NamedTuple):
    """A tensor that the pool has, or some rows of one expert in a tensor of fused experts."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    expert: int | None = None
    first_row: int = 0

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def slice(self) -> Slice:
        if self.expert is None:
            return Slice(self.name)
        return Slice(self.name).select(0, self.expert).narrow(0, self.first_row, self.shape[0])


def stored_tensors(weights: Weights, model_config: Any) -> dict[str, Stored]:
    """Returns the version's tensors by vLLM's names for them.

    Sorting keeps a layer's tensors together, so that vLLM can finish the layer and free them.
    """
    kind = "" if model_config.using_transformers_backend() else model_config.hf_config.model_type
    endings = _ENDINGS.get(kind, {})
    tensors: dict[str, Stored] = {}
    for name, spec in sorted(weights.specs().items()):
        stored = Stored(name, *spec)
        path, _, last = name.rpartition(".")
        if (
            kind in _UNFUSED
            and path.endswith(".experts")
            and last in _MATRICES
            and len(stored.shape) == 3
        ):
            tensors.update(_unfused(stored, path, _MATRICES[last]))
        elif ending := next((each for each in endings if name.endswith(each)), None):
            tensors[name.removesuffix(ending) + endings[ending]] = stored
        else:
            tensors[name] = stored
    return tensors


def _unfused(fused: Stored, path: str, matrices: tuple[str, ...]) -> Iterator[tuple[str, Stored]]:
    experts, rows, columns = fused.shape
    rows //= len(matrices)
    for expert in range(experts):
        for index, matrix in enumerate(matrices):
            part = Stored(fused.name, fused.dtype, (rows, columns), expert, index * rows)
            yield f"{path}.{expert}.{matrix}.weight", part
