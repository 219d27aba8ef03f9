"""Prepares a new version for a model that is being streamed."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Mapping

import torch

from .. import _core
from .._common.errors import InvalidArgumentError
from .._loading import values
from .._loading.conversions import ModelMustPause
from .._loading.record import LoadRecord, LoadRules, lower
from .._loading.state_dict import has_own_loader
from .._model.compiled import leave_uncompiled
from .._storage.modules import saved_tensors
from .._storage.views import meta_like, view_key
from .._storage.wrappers import unwrap

# An update is the source of the blocks, and a function that loads the resident tensors.
PreparedUpdate = tuple[_core.Source, Callable[[], None]]


def _tensor_states(model: torch.nn.Module) -> list[tuple[object, ...]]:
    """Returns a list that changes if a tensor is added, replaced, rebound, edited or resident."""
    return [
        (
            name,
            id(each),
            view_key(each),
            _core.is_streamed(each),
            each.is_inference() or each._version,
        )
        for name, each in unwrap(saved_tensors(model)).items()
    ]


class Updater:
    """Remembers how the blocks were laid out, since the model's tensors may change afterwards."""

    def __init__(self, model: torch.nn.Module, streamed: Mapping[str, torch.Tensor]) -> None:
        self._model = weakref.ref(model)
        self._slots = {name: (view_key(each), meta_like(each)) for name, each in streamed.items()}

    def check(self, source: _core.Source, rules: LoadRules) -> Callable[[], PreparedUpdate]:
        """Refuses a source that does not fit, if that can be told while the model runs.

        It returns a function that prepares the update once no request is open. That function
        records the loader again only if the model has its own loader or has changed meanwhile.
        """
        states, early = _tensor_states(self._live_model()), None
        with contextlib.suppress(ModelMustPause):
            early = self._prepare(source, dataclasses.replace(rules, is_running=True))

        def prepare() -> PreparedUpdate:
            model = self._live_model()
            if early is not None and not has_own_loader(model) and _tensor_states(model) == states:
                return early
            return self._prepare(source, rules)

        # The request that makes the update may have come from a compiled function.
        leave_uncompiled(prepare, with_callees=True)
        return prepare

    def _live_model(self) -> torch.nn.Module:
        model = self._model()
        if model is None:
            raise InvalidArgumentError("the model has been deleted")
        return model

    def _prepare(self, source: _core.Source, rules: LoadRules) -> PreparedUpdate:
        """Records the loader and checks the source, without changing the model."""
        model = self._live_model()
        record = LoadRecord(model, source, rules)
        tensors = unwrap(saved_tensors(model))
        names = {view_key(each): name for name, each in tensors.items() if _core.is_streamed(each)}
        for place in names.keys() - {place for place, _ in self._slots.values()}:
            raise InvalidArgumentError(
                f"{names[place]!r} has become another view of a streamed weight, so it cannot be "
                "given new values (detach the streamer, and offload the model again)"
            )
        in_slots = {}
        for slot, (place, like) in self._slots.items():
            name = names.get(place)
            # The tensor was replaced, so nothing reads this part of the slot.
            if name is None and slot in tensors:
                in_slots[slot] = values.zeros(like.dtype, like.shape)
            elif name is None:
                raise InvalidArgumentError(
                    f"{slot!r} is streamed, but the model no longer has it (detach the streamer, "
                    "and offload the model again)"
                )
            elif name in record.kept:
                raise InvalidArgumentError(f"{source.describe()} has nothing for {name!r}")
            elif (value := record.value_for(name, like.dtype)) is not None:
                in_slots[slot] = value
        blocks = lower(in_slots).source(source)
        _core.check_can_fill(blocks, [(slot, like) for slot, (_, like) in self._slots.items()])

        resident = {
            name: tensor
            for name, tensor in tensors.items()
            if name not in record.kept and not _core.is_streamed(tensor)
        }
        rest = record.lower(resident).source(source)
        _core.check_can_fill(rest, list(resident.items()))
        finish = record.prepare_effects()

        def load_rest() -> None:
            _core.read_into(rest, list(resident.items()), None)
            finish()

        leave_uncompiled(load_rest, with_callees=True)
        return blocks, load_rest
