"""What the engine needs to fill live tensors from a version, for `pull` and for a reload."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from . import _core
from ._arena import as_dict
from ._loading.record import Record, Rules
from ._model import check_unsaved, saved_tensors, sort_tensors
from ._slices import Positions, Sharded, Slices, checked_slices, localize


@dataclass(frozen=True)
class InPlace:
    """A module or a mapping, and how it is to be filled. The fields are as for `Reloader`."""

    target: torch.nn.Module | Sharded
    slices: Slices | None = None
    cast: bool = False
    strict: bool = True
    skip: Sequence[str] = ()
    has_transform: bool = False
    # These stand for the module's own parameters, which under FSDP2 come and go.
    parameters: Mapping[str, torch.Tensor] | None = None
    dtypes: Mapping[str, torch.dtype] | None = None

    def tensors(self, positions: Positions) -> dict[str, torch.Tensor]:
        """The plain tensors that this process holds. Adds to `positions` where the shards lie."""
        if isinstance(self.target, torch.nn.Module):
            return localize(saved_tensors(self.target, self.parameters), positions)
        return localize(as_dict(self.target), positions)

    def plan(
        self,
        weights: _core.Weights,
        undoing: contextlib.ExitStack | None = None,
        *,
        is_running: bool = False,
    ) -> tuple[_core.ModelState, _core.LoadOptions, Record | None]:
        """`undoing` is as for `Record`. A mapping has no loader, and so no record."""
        positions: Positions = {}
        tensors = self.tensors(positions)
        slices = checked_slices(self.slices, tensors)
        record, made = None, _core.Record()
        if isinstance(self.target, torch.nn.Module):
            rules = Rules(
                cast=self.cast and not self.has_transform,
                strict=self.strict and self.slices is None,
                is_running=is_running,
                skip=self.skip,
                is_by_hand=lambda name: self.has_transform or name in slices,
                dtypes=None if self.has_transform else self.dtypes,
            )
            record = Record(self.target, weights, rules, undoing, self.parameters)
            check_unsaved(sort_tensors(self.target)[2])
            # The record may have untied some.
            tensors = self.tensors(positions) if undoing else tensors
            tensors = {k: v for k, v in tensors.items() if k not in record.kept}
            made = record.lower(tensors, positions, but=record.tied_to(slices))
        for name, recipe in slices.items():
            made.add_recipe(name, recipe._excerpt(record.namesake(name) if record else ""))

        options = _core.LoadOptions()
        options.set_record(made)
        for name, (offset, shape) in positions.items():
            if name in tensors:
                options.set_position(name, offset, shape)
        dtypes = self.dtypes or {}
        # A record has the casts of the tensors that it fills, and the engine casts the others.
        by_hand = tensors if record is None or self.has_transform else record.tied_to(slices)
        is_recast = any(
            dtypes.get(k, v.dtype) != v.dtype for k, v in tensors.items() if k in by_hand
        )
        options.cast, options.skip, options.strict = self.cast or is_recast, list(self.skip), False
        return _core.ModelState(tensors, {}, {}, record is not None), options, record
