"""A new version for a model that is being streamed."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping

import torch

from . import _core
from ._errors import InvalidArgumentError
from ._loading import values
from ._loading.record import Record, Rules, lower
from ._model import saved_tensors
from ._views import meta_like
from ._wrappers import unwrap


class Updater:
    """Remembers how the blocks were laid out, since the model's tensors may change afterwards."""

    def __init__(
        self, model: torch.nn.Module, tensors: Mapping[str, torch.Tensor], rules: Rules
    ) -> None:
        self._model = weakref.ref(model)
        self._rules = dataclasses.replace(rules, dtypes={k: v.dtype for k, v in tensors.items()})
        self._streamed = {k: (v, meta_like(v)) for k, v in tensors.items() if _core.is_streamed(v)}

    def prepare(self, source: _core.Source) -> tuple[_core.Source, Callable[[], None]]:
        """The source of the blocks, and what loads the rest. This changes nothing."""
        model = self._model()
        if model is None:
            raise InvalidArgumentError("the model has been deleted")
        record = Record(model, source, self._rules)
        tensors = unwrap(saved_tensors(model))
        names = {id(each): name for name, each in tensors.items() if _core.is_streamed(each)}
        in_slots = {}
        for slot, (tensor, like) in self._streamed.items():
            name = names.get(id(tensor))
            if name is None:  # The model has another tensor now, so nothing reads this place.
                in_slots[slot] = values.zeros(like.dtype, like.shape)
            elif name in record.kept:
                raise InvalidArgumentError(f"{source.describe()} has nothing for {name!r}")
            elif (value := record.value_for(name, like.dtype)) is not None:
                in_slots[slot] = value
        blocks = lower(in_slots).source(source)
        _core.check_can_fill(blocks, [(slot, like) for slot, (_, like) in self._streamed.items()])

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

        return blocks, load_rest
