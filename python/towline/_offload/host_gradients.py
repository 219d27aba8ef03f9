"""Hooks a model's parameters, so that each gradient leaves for host memory as it is made."""

import torch
from torch.utils.hooks import RemovableHandle

from .. import _core
from .._storage.wrappers import is_wrapper
from .host_step import watch_optimizers


class HostGradients(RemovableHandle):
    """The handle of the hooks on one model's parameters. The streamer removes it on `detach`."""

    def __init__(self, model: torch.nn.Module) -> None:
        copies = _core.HostCopies()
        self._handles = [_hook(each, copies) for each in model.parameters() if _can_train(each)]
        watch_optimizers()

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()


def _can_train(parameter: torch.Tensor) -> bool:
    return (
        (parameter.is_floating_point() or parameter.is_complex())
        and (parameter.is_cpu or parameter.is_cuda)
        and parameter.is_leaf
        and parameter.layout == torch.strided
        and not (is_wrapper(parameter) or parameter.is_inference())
    )


def _hook(parameter: torch.Tensor, copies: _core.HostCopies) -> RemovableHandle:
    """Hooks even a frozen parameter, which PyTorch would refuse, since it may be unfrozen later."""
    was_trained = parameter.requires_grad
    parameter.requires_grad = True
    handle: RemovableHandle = parameter.register_post_accumulate_grad_hook(copies)
    parameter.requires_grad = was_trained
    return handle
