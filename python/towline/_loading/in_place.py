"""Plans the filling of live tensors from a version, for `Pool.pull` and for `Reloader`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .. import _core
from .._model.guard import changing_model, changing_tensors, guard_of
from .._model.pipelines import model_in
from .._storage import modules
from .._storage.arena import as_dict
from .._storage.slices import Positions, Sharded, Slices, checked_slices, localize
from .conversions import ModelMustPause
from .record import LoadRecord, LoadRules


class PreparedLoad(NamedTuple):
    state: _core.ModelState
    options: _core.LoadOptions
    # The engine calls this once the tensors are filled, before it admits any request.
    finish: Callable[[], None]


@dataclass(frozen=True)
class InPlaceLoad:
    """A module or a mapping, and how to fill it. The fields are `Reloader`'s arguments."""

    target: torch.nn.Module | Sharded
    slices: Slices | None = None
    cast: bool = False
    strict: bool = True
    skip: Sequence[str] = ()
    has_transform: bool = False
    # These are used in place of the module's parameters, which FSDP2 replaces as it runs.
    parameters: Mapping[str, torch.Tensor] | None = None
    dtypes: Mapping[str, torch.dtype] | None = None

    def tensors(self, positions: Positions) -> dict[str, torch.Tensor]:
        """Returns this process's plain tensors, and adds each shard's place to `positions`."""
        if isinstance(self.target, torch.nn.Module):
            return localize(modules.saved_tensors(self.target, self.parameters), positions)
        return localize(as_dict(self.target), positions)

    def guard(self) -> _core.ModelGuard:
        if isinstance(self.target, torch.nn.Module):
            return guard_of(model_in(self.target)[0]).core
        return _core.guard_of(_core.ModelState(self.tensors({}), {}, {}, False, None))

    @contextlib.contextmanager
    def planned(
        self, weights: _core.Weights, rollback: contextlib.ExitStack | None = None
    ) -> Iterator[PreparedLoad]:
        """Plans a load of `weights`, and guards the target while the caller runs that load.

        `rollback` has the same meaning as in `LoadRecord`.
        """
        if not isinstance(self.target, torch.nn.Module):
            state, options, _ = self._plan(weights, rollback, is_running=True)
            with changing_tensors(_core.guard_of(state), lambda: self.tensors({}).values()):
                yield PreparedLoad(state, options, lambda: None)
            return
        with changing_model(*model_in(self.target)) as guard:
            try:
                state, options, record = self._plan(weights, rollback, is_running=True)
            except ModelMustPause:
                with contextlib.closing(_core.Pause(guard.core)):
                    modules.reshard(self.target)
                    state, options, record = self._plan(weights, rollback, is_running=False)
            assert record is not None
            apply_effects = record.prepare_effects()

            def finish() -> None:
                apply_effects()
                if not self.skip:
                    guard.mark_parts_whole()

            guard.hold_for_ungated_calls()
            yield PreparedLoad(state, options, finish)

    def pull(self, weights: _core.Weights, where: _core.Location | None, *, fan_out: bool) -> None:
        """Fills the target once. Unlike a reload, a pull may untie tensors or allocate them."""
        modules.reshard(self.target)
        model = self.target if isinstance(self.target, torch.nn.Module) else None
        with contextlib.ExitStack() as rollback, self.planned(weights, rollback) as plan:
            plan.options.fan_out = fan_out
            if model is None or not any(t.is_meta for t in modules.all_tensors(model).values()):
                _core.load_into(weights, plan.state, plan.options, where, plan.finish)
                rollback.pop_all()
                return
            # A model on `meta` is not running. Its loader's effects may use its views, which get
            # their memory only at the end of this `with` block, so the effects run after it.
            with modules.leaving_meta(model):
                _core.load_into(weights, plan.state, plan.options, where, None)
            rollback.pop_all()
            with contextlib.closing(_core.Pause(self.guard())):
                plan.finish()

    def _plan(
        self, weights: _core.Weights, rollback: contextlib.ExitStack | None, *, is_running: bool
    ) -> tuple[_core.ModelState, _core.LoadOptions, LoadRecord | None]:
        """Returns the engine's arguments, and the record. A mapping has no loader to record."""
        positions: Positions = {}
        tensors = self.tensors(positions)
        slices = checked_slices(self.slices, tensors)
        record, made = None, _core.LoweredRecord()
        if isinstance(self.target, torch.nn.Module):
            rules = LoadRules(
                cast=self.cast and not self.has_transform,
                strict=self.strict and self.slices is None,
                is_running=is_running,
                skip=self.skip,
                is_caller_filled=lambda name: self.has_transform or name in slices,
                dtypes=None if self.has_transform else self.dtypes,
            )
            record = LoadRecord(self.target, weights, rules, rollback, self.parameters)
            modules.check_unsaved(modules.classify_tensors(self.target)[2])
            # Recording may have untied some tensors, so they are listed again.
            tensors = self.tensors(positions) if rollback else tensors
            tensors = {k: v for k, v in tensors.items() if k not in record.kept}
            made = record.lower(tensors, positions, but=record.tied_to(slices))
        for name, recipe in slices.items():
            made.add_recipe(name, recipe._excerpt(record.stored_name(name) if record else ""))

        options = made.load_options()
        for name, (offset, shape) in positions.items():
            if name in tensors:
                options.set_position(name, offset, shape)
        dtypes = self.dtypes or {}
        # A record already casts the tensors that it fills, and the engine casts the others.
        caller_filled = tensors if record is None or self.has_transform else record.tied_to(slices)
        is_recast = any(
            dtypes.get(k, v.dtype) != v.dtype for k, v in tensors.items() if k in caller_filled
        )
        options.cast, options.skip = self.cast or is_recast, list(self.skip)
        guard = None if record is None else self.guard()
        return _core.ModelState(tensors, {}, {}, record is not None, guard), options, record
