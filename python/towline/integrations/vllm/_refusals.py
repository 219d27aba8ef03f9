"""Finds that a version does not fit a model, while the model can still go on serving."""

import contextlib
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.model_loader.reload import lifecycle
from vllm.model_executor.model_loader.reload.direct import loadable_tensors

from ... import _core
from ..._common.errors import Error, MismatchError
from ..._pool.pool import Weights
from ._names import Stored


def feed(model: Any, weights: Weights, tensors: Iterable[tuple[str, torch.Tensor]]) -> Any:
    """Calls `load_weights`. If that rejects a tensor, the error names it and its version."""
    last = ""

    def noting() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal last
        for name, tensor in tensors:
            last = f", at or before {name!r} of {list(tensor.shape)}"
            yield name, tensor

    try:
        return model.load_weights(noting())
    except (AssertionError, IndexError, KeyError, RuntimeError, ValueError) as error:
        if isinstance(error, Error | torch.OutOfMemoryError):
            raise
        # vLLM may list every one of the model's parameters.
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 300)
        raise MismatchError(
            f"version {weights.version} of {weights.name!r} does not fit the model{last}: {cause}"
        ) from error


def rehearse(model: Any, weights: Weights, stored: Mapping[str, Stored]) -> None:
    """Calls `load_weights` with tensors that are never read, and leaves out its copies."""
    blanks = (
        (name, torch.empty(each.shape, dtype=each.dtype, device="cpu"))
        for name, each in stored.items()
    )
    with _WithoutCopies():
        feed(model, weights, blanks)


class _WithoutCopies(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is not torch.Tensor.copy_:
            return func(*args, **kwargs or {})
        args[1].expand(args[0].shape)  # This raises wherever the copy would.
        return args[0]


class StateBefore:
    """Notes a model's state before vLLM's `start_reload`, which only takes other views of it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._was_whole = not model.__dict__.get("_direct_reload_begun")
        self._states = [(each, each.data, dict(vars(each))) for _, each in loadable_tensors(model)]
        self._fingerprint = self._take_fingerprint()

    def restore(self) -> bool:
        """Ends the reload if no weight has changed, and returns whether it did."""
        with contextlib.suppress(Error, RuntimeError):
            held = [each for _, each in loadable_tensors(self._model)]
            is_same = list(map(id, held)) == [id(each) for each, _, _ in self._states]
            if self._was_whole and is_same and self._take_fingerprint() == self._fingerprint:
                for tensor, data, attributes in self._states:
                    tensor.data, tensor.__dict__ = data, attributes
                self._model.__dict__.pop("_direct_reload_begun", None)
                lifecycle._weight_update_active = False
                return True
        return False

    def _take_fingerprint(self) -> int:
        return _core.fingerprint([data for _, data, _ in self._states])
