"""Finds the parts of the parameters that vLLM and SGLang fuse from several of a checkpoint's."""

from collections.abc import Iterator

import torch


def fused_parts(model: torch.nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Yields a parameter's name, a part's description and its view, for each part to be loaded.

    Both systems check a load by the parameter at best, and so accept `q_proj` without `k_proj`.
    """
    for path, parent in model.named_modules():
        # These layers of Gemma read an earlier layer's keys and values, and need none themselves.
        shares_kv = any(getattr(parent, flag, 0) for flag in ("is_kv_shared", "is_kv_shared_layer"))
        for child, module in parent.named_children():
            for name, label, part in [*_projections(module, shares_kv), *_experts(module)]:
                if part.numel() > 0:
                    yield f"{path}.{child}.{name}".lstrip("."), label, part


def _projections(
    module: torch.nn.Module, shares_kv: bool
) -> Iterator[tuple[str, str, torch.Tensor]]:
    sizes = list(getattr(module, "output_partition_sizes", ()))
    if hasattr(module, "total_num_kv_heads") and len(sizes) == 3:
        labels = ["queries"] if shares_kv else ["queries", "keys", "values"]
    elif len(sizes) == 2 and sizes[0] == sizes[1]:
        labels = ["first half", "second half"]
    else:
        return  # Other mergers may have parts that only pad.
    for name, parameter in module.named_parameters(recurse=False):
        if name in ("weight", "bias") and parameter.shape[:1] == (sum(sizes),):
            for label, part in zip(labels, parameter.data.split(sizes), strict=False):
                yield name, label, part


def _experts(module: torch.nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    held = dict(module.named_parameters(recurse=False))
    up, down = held.get("w13_weight"), held.get("w2_weight")
    if up is None or down is None or up.dim() != 3 or down.dim() != 3:
        return
    halves = 2 if up.shape[1] == 2 * down.shape[2] else 1
    for index in range(len(up)):
        yield "w2_weight", f"local expert {index}", down.data[index]
        for half in up.data[index].chunk(halves):
            yield "w13_weight", f"local expert {index}", half
