"""Turns recorded values into the engine's recipes and formulas, and evaluates them on demand."""

import math
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from .. import _core
from .._common.errors import InvalidArgumentError
from . import values
from .values import Cast, Constant, Join, LazyValue, OpCall, OpResult, Read, aten

# Two tensors are compared in pieces of about this many elements, to bound the memory.
_COMPARED_AT_ONCE = 1 << 22


def stored_values(source: _core.Source) -> dict[str, LazyValue]:
    return {
        name: Read(getattr(torch, dtype), shape, name, address, strides)
        for name, dtype, shape, strides, address in source.entries()
    }


def to_excerpt(value: LazyValue) -> _core.Excerpt:
    if isinstance(value, Join):
        return _core.Excerpt.join(list(map(to_excerpt, value.parts)), value.dim, False)
    assert isinstance(value, Read)
    whole = _core.Excerpt(value.name)
    return whole if value.is_whole else whole.strided(value.offset, value.shape, value.strides)


class _FormulaWriter:
    def __init__(self) -> None:
        self.formula = _core.Formula()
        self._variables: dict[LazyValue, torch.Tensor] = {}
        self._results: dict[OpCall, list[torch.Tensor]] = {}

    def variable(self, value: LazyValue) -> torch.Tensor:
        if value not in self._variables:
            self._variables[value] = self._define(value)
        return self._variables[value]

    def _define(self, value: LazyValue) -> torch.Tensor:
        if isinstance(value, Constant):
            return _values_of(value)
        if isinstance(value, OpResult):
            variable = self._run(value.step)[value.index]
        elif isinstance(value, Cast):
            cast = OpCall(aten._to_copy.default, (value.of,), {"dtype": value.dtype})
            [variable] = self._run(cast)
        elif isinstance(value, Join) and not values.is_plannable(value):
            [variable] = self._run(OpCall(aten.cat.default, (value.parts, value.dim), {}))
        else:
            variable = torch.empty(0, device="meta")
        variable.data = torch.empty(value.shape, dtype=value.dtype, device="meta")
        if values.is_plannable(value):
            self.formula.add_input(variable, to_excerpt(value))
        return variable

    def _run(self, step: OpCall) -> list[torch.Tensor]:
        if step not in self._results:
            given, named = tree_map_only(LazyValue, self.variable, (step.arguments, step.keywords))
            self._results[step] = [torch.empty(0, device="meta") for _ in range(step.results)]
            schema = step.operator._schema
            self.formula.add_step(
                schema.name, schema.overload_name, given, named, self._results[step]
            )
        return self._results[step]


def _values_of(value: Constant) -> torch.Tensor:
    if value.tensor.is_meta:
        raise InvalidArgumentError(
            "the model's loader reads a tensor of the model that is on the meta device"
        )
    return value.tensor.detach().clone() if value.may_change else value.tensor


def to_formula(value: LazyValue) -> _core.Formula:
    writer = _FormulaWriter()
    # The engine makes the last cast as it writes the result, with no copy in between.
    uncast = value.of if isinstance(value, Cast) else value
    writer.formula.set_result(writer.variable(uncast), value.dtype)
    return writer.formula


def evaluate(source: _core.Source, tree: Any) -> Any:
    """Returns `tree` with each lazy value in it replaced by a real tensor on the CPU."""
    return tree_map_only(LazyValue, lambda value: _core.evaluate(source, to_formula(value)), tree)


def is_same(first: LazyValue, second: LazyValue) -> bool:
    """Returns true if both values are the same bytes of the source. It reads no data."""
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    if isinstance(first, Cast) and isinstance(second, Cast):
        return is_same(first.of, second.of)
    if isinstance(first, Read) and isinstance(second, Read):
        places = {(each.address, each.offset, each.strides) for each in (first, second)}
        return len(places) == 1
    return first is second


def are_equal(source: _core.Source, first: LazyValue, second: LazyValue) -> bool:
    """Compares two values as `torch.equal` does, and stops reading at the first difference."""
    if first.shape != second.shape:
        return False
    if is_same(first, second) or 0 in first.shape:
        return True
    if not first.shape:
        return torch.equal(*evaluate(source, (first, second)))
    rows = max(1, _COMPARED_AT_ONCE // math.prod(first.shape[1:]))
    for start in range(0, first.shape[0], rows):
        length = min(rows, first.shape[0] - start)
        pieces = [values.narrow(each, 0, start, length) for each in (first, second)]
        if not torch.equal(*evaluate(source, pieces)):
            return False
    return True
