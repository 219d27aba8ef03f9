"""Sees edits through `Tensor.data`, where PyTorch does not report them."""

from typing import Any

import torch

from . import _core

_DATA: Any = torch._C.TensorBase.data


class _WatchedData:
    """`Tensor.data` as it is, but the engine hears of each alias of a streamed weight."""

    def __get__(self, tensor: torch.Tensor | None, _kind: object = None) -> Any:
        if tensor is None:
            return _DATA  # Tensor subclasses recognise the attribute by this object.
        alias = _DATA.__get__(tensor)
        if type(alias) is torch.Tensor:
            _core.watch_alias(alias)
        return alias

    def __set__(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        _DATA.__set__(tensor, value)


def watch_data_aliases() -> None:
    """From now on, for the whole process. An alias has a version count of its own."""
    torch.Tensor.data = _WatchedData()  # type: ignore[assignment]
