"""What the engine needs to fill live tensors from a version, for `pull` and for a reload."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from . import _core
from ._arena import as_dict
from ._loading.conversions import ModelMustPause
from ._loading.record import Record, Rules
from ._model import all_tensors, check_unsaved, leaving_meta, reshard, saved_tensors, sort_tensors
from ._slices import Positions, Sharded, Slices, checked_slices, localize

Plan = tuple[_core.ModelState, _core.LoadOptions, Record | None]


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
    # A module's. The engine finds that of a mapping by its first tensor.
    guard: _core.ModelGuard | None = None

    def tensors(self, positions: Positions) -> dict[str, torch.Tensor]:
        """The plain tensors that this process holds. Adds to `positions` where the shards lie."""
        if isinstance(self.target, torch.nn.Module):
            return localize(saved_tensors(self.target, self.parameters), positions)
        return localize(as_dict(self.target), positions)

    def plan(self, weights: _core.Weights, undoing: contextlib.ExitStack | None = None) -> Plan:
        """`undoing` is as for `Record`. A mapping has no loader, and so no record."""
        with contextlib.suppress(ModelMustPause):
            return self._plan(weights, undoing, is_running=True)
        plans = []

        def plan() -> None:
            reshard(self.target)
            plans.append(self._plan(weights, undoing, is_running=False))

        assert self.guard is not None
        self.guard.between_requests(plan)
        return plans[0]

    def pull(self, weights: _core.Weights, where: _core.Location | None, *, fan_out: bool) -> None:
        """Fills the target once. Unlike a reload, that may untie tensors or give them memory."""
        reshard(self.target)
        with contextlib.ExitStack() as undoing:
            state, options, record = self.plan(weights, undoing)
            options.fan_out = fan_out
            finish = record.prepare_effects() if record else None
            model = self.target if isinstance(self.target, torch.nn.Module) else None
            if model is None or not any(each.is_meta for each in all_tensors(model).values()):
                _core.load_into(weights, state, options, where, finish)
            else:  # It cannot be running, and its loader's effects need its views to have followed.
                with leaving_meta(model):
                    _core.load_into(weights, state, options, where, None)
                undoing.pop_all()
                if finish:
                    finish()
            undoing.pop_all()

    def _plan(
        self, weights: _core.Weights, undoing: contextlib.ExitStack | None, *, is_running: bool
    ) -> Plan:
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
        return _core.ModelState(tensors, {}, {}, record is not None, self.guard), options, record
