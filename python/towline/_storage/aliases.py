"""Tells the engine of the aliases of streamed weights that PyTorch does not report.

Each `watch_` function replaces one attribute of `torch.Tensor` for the whole process. Looked up on
the class, the attribute is still PyTorch's own object, because tensor subclasses recognise it by
identity.
"""

import types
import weakref
from typing import Any

import torch

from .. import _core

_DATA: Any = torch._C.TensorBase.data
_NUMPY: Any = torch._C.TensorBase.numpy
_DLPACK: Any = torch.Tensor.__dlpack__

# This holds the tensors in DLPack capsules, by id. Each lives as long as its capsule's consumer.
exported: "weakref.WeakValueDictionary[int, torch.Tensor]" = weakref.WeakValueDictionary()


class _WatchedData:
    """Behaves as `Tensor.data`, and tells the engine of each alias of a streamed weight."""

    def __get__(self, tensor: torch.Tensor | None, _kind: object = None) -> Any:
        if tensor is None:
            return _DATA
        alias = _DATA.__get__(tensor)
        if not torch.compiler.is_compiling() and type(alias) is torch.Tensor:
            _core.watch_alias(alias)
        return alias

    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        _DATA.__set__(tensor, value)


def watch_data_aliases() -> None:
    """Watches `Tensor.data`, whose result has its own version count and so hides its edits."""
    torch.Tensor.data = _WatchedData()  # type: ignore[assignment]


def _numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    array = _NUMPY(tensor, force=force)
    if torch.compiler.is_compiling():
        return array
    if isinstance(base := getattr(array, "base", None), torch.Tensor):
        _core.note_external_view(base)
    return array


class _WatchedNumpy:
    def __get__(self, tensor: torch.Tensor | None, _kind: object = None) -> Any:
        return _NUMPY if tensor is None else types.MethodType(_numpy, tensor)


def watch_numpy_views() -> None:
    """Watches `Tensor.numpy`, since an array made while a block runs must not outlast its slot."""
    torch.Tensor.numpy = _WatchedNumpy()  # type: ignore[assignment]


def _dlpack(tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    if torch.compiler.is_compiling() or tensor.requires_grad or not _core.storage_id(tensor):
        return _DLPACK(tensor, *arguments, **keywords)
    alias = tensor.detach()
    capsule = _DLPACK(alias, *arguments, **keywords)
    exported[id(alias)] = alias
    _core.note_external_view(alias)
    return capsule


class _WatchedDlpack:
    def __get__(self, tensor: torch.Tensor | None, _kind: object = None) -> Any:
        return _DLPACK if tensor is None else types.MethodType(_dlpack, tensor)


def watch_dlpack_views() -> None:
    """Watches DLPack exports. Unlike `numpy`, they leave no mark on the storage to find later."""
    torch.Tensor.__dlpack__ = _WatchedDlpack()  # type: ignore[assignment, method-assign]
