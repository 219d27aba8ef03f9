"""Turns a model that a library has filled with placeholders into an ordinary model on `meta`."""

from collections.abc import Iterator
from typing import Any

import torch

from .. import _core
from .._storage.views import dense_like, parameter_if
from .._storage.wrappers import is_wrapper, rewrap, unwrap
from .libraries import LibraryLoad, named_tensors
from .lowering import evaluate
from .placeholders import Placeholder
from .state_dict import has_extra_state

_INTERNAL = ("_storage", "_meta", "_is_param")
# bitsandbytes keeps a weight's scales this many attributes away from its module.
_DEEPEST = 6


def _tensors_within(holder: Any, seen: set[int], depth: int = 0) -> Iterator[tuple[Any, Any]]:
    """Yields the container and the key of each tensor that can be reached from `holder`."""
    items = holder if isinstance(holder, dict | list) else getattr(holder, "__dict__", None)
    if id(holder) in seen or depth > _DEEPEST or not isinstance(items, dict | list):
        return
    seen.add(id(holder))
    for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
        if isinstance(item, torch.Tensor):
            if key not in _INTERNAL:
                yield items, key
                yield from _tensors_within(item, seen, depth + 1)
        elif _may_hold_tensors(item) and key not in _INTERNAL:
            yield from _tensors_within(item, seen, depth + 1)


def _may_hold_tensors(item: object) -> bool:
    """Returns false for callables, because each module is searched separately."""
    if isinstance(item, dict | list):
        return bool(item)
    return hasattr(item, "__dict__") and not callable(item)


class LoadedTensors:
    """Finds the placeholders in a model that a library has loaded, and replaces them."""

    def __init__(self, loaded: LibraryLoad) -> None:
        self._model, self._recording = loaded.model, loaded.recording
        self._saved = [
            (name, module, leaf, tensor)
            for name, module, leaf, tensor in named_tensors(loaded.model)
            if leaf not in module._non_persistent_buffers_set
        ]
        plain = unwrap({name: tensor for name, _, _, tensor in self._saved})
        self._weights = {
            id(each): (each, self._recording.stand_in(each)) for each in plain.values()
        }
        # The new tensors are keyed by the id of the tensor that they replace, so that ties are
        # kept.
        self._made: dict[int, torch.Tensor] = {}
        self._others = list(self._find_others())

    def _find_others(self) -> Iterator[tuple[str, Any, Any, Placeholder]]:
        """Yields each unsaved placeholder, after its module's path, container and key."""
        seen: set[int] = set()
        for path, module in self._model.named_modules():
            for items, key in _tensors_within(module, seen):
                stand_in = self._recording.stand_in(items[key])
                if isinstance(stand_in, Placeholder) and id(items[key]) not in self._weights:
                    yield path, items, key, stand_in

    def _base_of(self, view: Placeholder) -> torch.Tensor | None:
        for weight, stand_in in self._weights.values():
            if isinstance(stand_in, Placeholder) and view.is_view_of(stand_in):
                return weight
        return None

    def find_derived(self) -> str | None:
        """Returns the path of a module that keeps source values outside its state dict, if any."""
        for path, _, _, other in self._others:
            module = self._model.get_submodule(path)
            if self._base_of(other) is None and not has_extra_state(module):
                return path
        return None

    def put_on_meta(self, source: _core.Source, device: torch.device | None) -> None:
        """Moves the saved tensors and their views to `meta`. Other placeholders are evaluated.

        The evaluated tensors go on `device`.
        """
        for _, items, key, other in self._others:
            if (base := self._base_of(other)) is not None:
                where = other.shape, other.stride(), other.storage_offset()
                items[key] = self._on_meta("", base).detach().as_strided(*where)
            else:
                items[key] = evaluate(source, other.value()).to(device)
        for name, module, leaf, tensor in self._saved:
            if (new := self._on_meta(name, tensor)) is not tensor:
                vars(new).update(
                    {k: v for k, v in vars(tensor).items() if k not in _INTERNAL} | vars(new)
                )
                setattr(module, leaf, new)

    def _on_meta(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._made:
            self._made[id(tensor)] = self._make(name, tensor)
        return self._made[id(tensor)]

    def _make(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        if is_wrapper(tensor):
            parts = {k: self._on_meta(k, each) for k, each in unwrap({name: tensor}).items()}
            made: torch.Tensor = rewrap(name, tensor, parts).requires_grad_(tensor.requires_grad)
            if isinstance(tensor, torch.nn.Parameter):
                made._is_param = True
            return made
        stand_in = self._recording.stand_in(tensor)
        if not isinstance(stand_in, Placeholder):
            return tensor
        empty = dense_like(stand_in)
        if tensor.is_meta:  # This is a subclass's instance, which must be kept.
            tensor.data = empty
            return tensor
        return parameter_if(tensor, empty)
