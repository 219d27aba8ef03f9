"""Resolves ties: tensors that a model shares under several names, while a source may not."""

import contextlib
from collections.abc import Mapping

import torch

from .. import _core
from .._common.errors import MismatchError
from .._storage.views import parameter_if, view_key
from .._storage.wrappers import is_dtensor
from .lowering import are_equal
from .names import key_of
from .values import LazyValue


def find_ties(tensors: Mapping[str, torch.Tensor]) -> list[list[str]]:
    """Returns a list of names for each tensor that has several."""
    by_storage: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        by_storage.setdefault(_core.storage_id(tensor) or id(tensor), []).append(name)
    by_view: dict[object, list[str]] = {}
    for names in by_storage.values():
        for name in names if len(names) > 1 else ():
            by_view.setdefault(view_key(tensors[name]), []).append(name)
    return [names for names in by_view.values() if len(names) > 1]


def resolve_tie(
    model: torch.nn.Module,
    names: list[str],
    state: dict[str, LazyValue],
    source: _core.Source,
    rollback: contextlib.ExitStack | None,
) -> bool:
    """Gives a tied tensor's `names` one value in `state`, or unties those whose values differ.

    It unties only if it is given `rollback`, onto which it pushes the undoing. It returns true if
    it untied any.
    """
    groups: list[list[str]] = []
    for name in names:
        if (value := state.get(key_of(name))) is None:
            continue
        equal = (each for each in groups if are_equal(source, state[key_of(each[0])], value))
        if (group := next(equal, None)) is None:
            groups.append([name])
        else:
            group.append(name)
            state[key_of(name)] = state[key_of(group[0])]
    for group in groups[1:]:
        slots = [_attribute_of(model, name) for name in group]
        others = [_attribute_of(model, name) for name in names if name not in group]
        tied = None if None in slots else getattr(*slots[0])  # type: ignore[misc]
        if rollback is None or tied is None or is_dtensor(tied) or set(slots) & set(others):
            raise MismatchError(
                f"{groups[0][0]!r} and {group[0]!r} are tied in the model, but differ in "
                f"{source.describe()} (build the model with them untied)"
            )
        own = parameter_if(tied, tied.detach().clone())
        for owner, leaf in filter(None, slots):
            rollback.callback(setattr, owner, leaf, getattr(owner, leaf))
            setattr(owner, leaf, own)
    return len(groups) > 1


def _attribute_of(model: torch.nn.Module, name: str) -> tuple[torch.nn.Module, str] | None:
    """Returns the tensor's module and attribute, or None for a part of a tensor subclass."""
    path, _, leaf = name.rpartition(".")
    owner = model
    for child in path.split(".") if path else ():
        if child not in owner._modules:
            return None
        owner = owner.get_submodule(child)
    return owner, leaf
