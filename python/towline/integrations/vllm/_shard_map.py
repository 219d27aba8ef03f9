"""Finds where the weights that one vLLM rank holds lie in the whole model's."""

import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.model_loader.weight_checksum import _tensors

_log = init_logger("vllm.towline")
# A probe needs as much memory as a forward pass of this many tokens.
_PROBE_ROWS = 512


class Piece(NamedTuple):
    """A part of a weight. Ranks that hold copies of a part yield equal pieces."""

    name: str
    tensor: torch.Tensor
    # This maps each divided dimension to the whole weight's index for each of the piece's.
    places: dict[int, torch.Tensor]
    # If set, the order of the elements is known only to engines that have the same format.
    format: str = ""
    # If set, only the first dimension's order is known, and pieces of other shards add to this one.
    unordered_shard: int | None = None


class _Segment(NamedTuple):
    """A stretch of a fused dimension, which is divided among the ranks by itself."""

    size: int  # This is one rank's share.
    shard: int
    shards: int


def own_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Returns a module's parameters, and those buffers that a checkpoint may have filled."""
    buffers = {
        name: buffer
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_floating_point() and name not in module._non_persistent_buffers_set
    }
    return {
        inner_name: inner.data
        for name, tensor in (dict(module.named_parameters(recurse=False)) | buffers).items()
        for inner_name, inner in _tensors(name, tensor)
        if inner.numel() and not inner.is_meta
    }


def find_pieces(model: torch.nn.Module, dtype: torch.dtype) -> Iterator[Piece]:
    """Yields all of this rank's weights.

    A weight that is divided in a way unknown here is taken as whole. Its pieces then agree only
    with those of an engine that divides it in the same way.
    """
    for path, module in model.named_modules():
        prefix = path.replace(".base_layer", "")  # LoRA wraps each layer that it may adapt.
        for piece in _module_pieces(module, dtype):
            yield piece._replace(name=f"{prefix}.{piece.name}")


def _module_pieces(module: torch.nn.Module, dtype: torch.dtype) -> Iterator[Piece]:
    weights = own_weights(module)
    if hasattr(module, "kv_b_proj"):
        # Each rank of an MLA layer derives `W_UV` and the like from its part of that projection.
        weights = {name: each for name, each in weights.items() if not name.startswith("W_")}
    if isinstance(module, linear.LinearBase) and _hides_matrix(module):
        try:
            yield from _probe(module, dtype)
            weights = {name: weights[name] for name in weights.keys() & {"bias"}}
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:
            # A layer that the model has fused into another may no longer run.
            _log.warning_once(
                "A layer of %s does not run alone (%s), so its weights match only those of an "
                "engine with the same kernel and tensor-parallel size",
                type(module.quant_method).__name__,
                repr(error),
            )
    for name, tensor in weights.items():
        if isinstance(module, RoutedExperts) and name.startswith(("w13_", "w2_")):
            yield from _expert_pieces(module, name, tensor)
        else:
            yield from _cut(name, tensor, *_division(module, name, tensor))


def _hides_matrix(layer: linear.LinearBase) -> bool:
    """Returns whether a layer keeps its matrix in a kernel's format."""
    if not isinstance(layer.quant_method, linear.UnquantizedLinearMethod):
        return True
    return hasattr(layer, "cpu_linear") and not layer.weight.numel()


def _probe(layer: linear.LinearBase, dtype: torch.dtype) -> Iterator[Piece]:
    """Yields a layer's matrix a few columns at a time, by multiplying rows of the identity."""
    width = getattr(layer, "input_size_per_partition", layer.input_size)
    device = next(layer.parameters()).device
    for columns in torch.arange(width).split(_PROBE_ROWS):
        rows = torch.zeros(len(columns), width, dtype=dtype, device=device)
        rows.diagonal(int(columns[0])).fill_(1)
        block = layer.quant_method.apply(layer, rows, None).T + 0.0  # The sum turns -0 into 0.
        dim, segments = _division(layer, "weight", block)
        if dim == 1:
            yield Piece("weight", block, {1: columns + segments[0].shard * width})
        else:
            for piece in _cut("weight", block, dim, segments):
                yield piece._replace(places=piece.places | {1: columns})


def _division(
    module: torch.nn.Module, name: str, tensor: torch.Tensor
) -> tuple[int, list[_Segment]]:
    """Returns the dimension that tensor parallelism divides, and its segments, if it has any."""
    loader = _loader_variables(getattr(module, name, None))
    if "shard_spec" in loader:
        ranks, rank = loader["tp_size"], loader["tp_rank"]
        return 0, [
            _Segment(size // ranks, *((0, 1) if copied else (rank, ranks)))
            for size, _, copied in loader["shard_spec"]
        ]
    if "shard_axis" in loader:
        axis = loader["shard_axis"] % tensor.dim()
        return axis, [_Segment(tensor.shape[axis], get_tensor_model_parallel_rank(), 1)]
    if isinstance(module, linear.RowParallelLinear) and tensor.dim() == 2:
        return 1, [_Segment(tensor.shape[1], module.tp_rank, module.tp_size)]
    if isinstance(module, linear.ColumnParallelLinear):
        sizes = module.output_partition_sizes
        copies = [1] + [getattr(module, "num_kv_head_replicas", 1)] * len(sizes)
        return 0, [
            _Segment(size, module.tp_rank // each, module.tp_size // each)
            for size, each in zip(sizes, copies, strict=False)
        ]
    if isinstance(module, VocabParallelEmbedding) and tensor.dim():
        # The rows that pad the vocabulary are zeros, which add nothing to a fingerprint.
        rows = module.shard_indices.num_org_elements_padded
        shard = module.shard_indices.padded_org_vocab_start_index // rows
        return 0, [_Segment(rows, shard, module.tp_size)]
    return 0, []


def _loader_variables(weight: object) -> dict[str, Any]:
    """Returns the arguments that a weight's own loader was made with, as in a recurrent layer."""
    variables: dict[str, Any] = {"loader": getattr(weight, "weight_loader", None)}
    while inspect.isfunction(loader := variables.get("loader")):
        variables = dict(inspect.getclosurevars(inspect.unwrap(loader)).nonlocals)
    return variables


def _expert_pieces(layer: RoutedExperts, name: str, tensor: torch.Tensor) -> Iterator[Piece]:
    """Yields a stack of experts twice, since most kernels reorder each expert's elements."""
    places = {}
    if (slots := layer._expert_map) is not None:
        [held] = torch.where(slots.cpu() >= 0)
        if tensor.shape[:1] == held.shape:
            places[0] = held[slots.cpu()[held].argsort()]
    rank, ranks = layer.moe_config.tp_rank, layer.moe_config.tp_size
    # A scale for each expert, or for each of its outputs, is copied and not divided.
    inner = tensor.shape[1:] if name.startswith("w13_") else tensor.shape[2:]
    yield Piece(name, tensor, places, unordered_shard=rank if inner.numel() > 2 else 0)
    method = layer.quant_method
    kernel = getattr(getattr(method, "moe_kernel", None), "fused_experts", method)
    format = f"{type(kernel).__name__}{getattr(kernel, 'isa', '')}/{ranks}"
    yield Piece(f"{name} of rank {rank}", tensor, places, format)


def _cut(name: str, tensor: torch.Tensor, dim: int, segments: list[_Segment]) -> Iterator[Piece]:
    sizes = [segment.size for segment in segments]
    if tensor.dim() <= dim or sum(sizes) != tensor.shape[dim]:
        yield Piece(name, tensor, {})
        return
    start = 0
    for (size, shard, shards), part in zip(segments, tensor.split(sizes, dim), strict=True):
        yield Piece(name, part, {dim: torch.arange(size) + start + shard * size})
        start += size * shards
