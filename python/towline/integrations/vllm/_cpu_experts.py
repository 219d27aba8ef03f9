"""Packs a CPU's unquantised experts again after an update.

vLLM packs them for its kernel only at the first load, so any update would leave them wrong.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from ._overriding import overriding


@contextlib.contextmanager
def packing_cpu_experts(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

            for method in {getattr(each, "quant_method", None) for each in model.modules()}:
                experts = getattr(getattr(method, "moe_kernel", None), "fused_experts", None)
                if isinstance(experts, CPUUnquantizedExperts):
                    set_up = functools.partial(_set_up_and_pack, method._setup_kernel, experts)  # type: ignore[union-attr]
                    stack.enter_context(overriding(method, _setup_kernel=set_up))
        yield


def _set_up_and_pack(set_up: Any, experts: Any, layer: Any, **weights: Any) -> None:
    # A release of vLLM that packs them itself must not have them packed twice.
    with overriding(experts, process_weights_after_loading=lambda _layer: None):
        set_up(layer, **weights)
    experts.process_weights_after_loading(layer)
