"""Runs an unchanged model on tensors that have the whole shape, and hold only this rank's rows.

The model therefore takes the branches, and makes the masks and the noise, that it would alone.
"""

import contextlib
import contextvars
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .. import _core
from .._common.errors import InvalidArgumentError
from .calls import Call, NeedsWhole, leaves, map_leaves, with_split
from .parts import Bands, Part, Split
from .rules import INSPECTIONS, find_rule, name_of
from .tensor_rules import MAY_COPY

# These would hand out memory that is not the whole tensor's, or replace it.
_RAW_ACCESS = {"data_ptr", "numpy", "set_", "storage", "untyped_storage", "__dlpack__", "__set__"}


class Unsplittable(Exception):
    """The model does something that would give a wrong result on parts."""


class SplitTensor(torch.Tensor):
    """What the model gets in place of a tensor. It has no memory of its own."""

    part: Part

    def __new__(cls, part: Part) -> "SplitTensor":
        local = part.local
        made = torch.Tensor._make_wrapper_subclass(
            cls, part.shape, dtype=local.dtype, device=local.device
        )
        torch._C._set_throw_on_mutable_data_ptr(made)
        made.part = part
        return made

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<a rank's part of a {self.dtype} tensor of {list(self.shape)}>"

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = name_of(func)
        if name in INSPECTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        return _make_call(name, func, args, kwargs or {}, has_rule=True)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Any,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Takes the calls that C++ makes, which do not pass through Python's functions."""
        name = func.overloadpacket.__name__
        return _make_call(name, func, args, kwargs or {}, has_rule=False)


class BandRun:
    """One pass through a model. `gathered` describes the first call that every rank made whole."""

    def __init__(self, group: _core.Group, layers: Mapping[int, str]) -> None:
        self._bands, self._layers = Bands(group), layers
        self.gathered = ""
        # A view that had to be made from a copy no longer shares its source's memory. This maps
        # the storages of both to each other.
        self._copies: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]]
        self._copies = weakref.WeakKeyDictionary()
        # These storages have missed a write to their source or copy.
        self._stale: weakref.WeakSet[Any] = weakref.WeakSet()

    def run(
        self, model: Callable[[torch.Tensor], Any], whole: torch.Tensor, bounds: Sequence[int]
    ) -> torch.Tensor | None:
        """Returns the model's result on the first rank. Rank `r` has the rows from `bounds[r]`."""
        split = Split(-2, tuple(bounds))
        token = _running.set(self)
        try:
            with _eagerly():
                result = model(SplitTensor(Part(self._bands.own(whole, split).clone(), split)))
        finally:
            _running.reset(token)
        if not isinstance(result, torch.Tensor):
            raise Unsplittable(f"the result is a {type(result).__name__}, and not a tensor")
        part = result.part if isinstance(result, SplitTensor) else Part(result, None)
        self._check_current(part)
        return self._bands.whole_on_first(part)

    def call(
        self,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: Mapping[str, Any],
        has_rule: bool,
    ) -> Any:
        given: dict[int, torch.Tensor] = {}

        def unwrap(value: Any) -> Any:
            if not isinstance(value, SplitTensor):
                return value
            given[id(value.part.local)] = value
            return value.part

        def wrap(value: Any) -> Any:
            if not isinstance(value, Part):
                return value
            # A call that works in place, or has nothing to do, returns its argument.
            same = given.get(id(value.local))
            is_same = isinstance(same, SplitTensor) and same.part.split == value.split
            return same if is_same else SplitTensor(value)

        if name in _RAW_ACCESS:
            raise Unsplittable(f"{self._name_layer()} calls {name}, and so needs the memory itself")
        unwrapped = {key: map_leaves(unwrap, value) for key, value in options.items()}
        call = Call(self._bands, name, function, map_leaves(unwrap, arguments), unwrapped)
        for operand in call.operands if self._stale else ():
            self._check_current(operand)
        result = self._compute(call, has_rule)
        if self._copies and (target := call.target) is not None:
            self._stale |= self._copies.get(target.local.untyped_storage(), set())
        return map_leaves(wrap, result)

    def _compute(self, call: Call, has_rule: bool) -> Any:
        rule = find_rule(call.name) if has_rule else None
        if rule is not None and call.name in ("conv2d", "conv3d"):
            call = self._split_again(call)
        if all(each.split is None for each in call.operands):
            return self._on_whole(call)
        try:
            if rule is None:
                raise NeedsWhole("for which Towline has no rule")
            result = rule(call)
        except NeedsWhole as why:
            self.gathered = self.gathered or f"{self._name_layer()} calls {call.name} {why}"
            return self._on_whole(call)
        if call.name in MAY_COPY and call.operands[0].is_inset:
            self._note_copy(call.operands[0].local, result.local)
        return result

    def _split_again(self, call: Call) -> Call:
        """Divides a convolution's work anew, after a call that has left its input whole."""
        first, size = call.operands[0], self._bands.size
        if first.split is not None or not call.arguments or len(first.shape) < 4:
            return call
        starts = _core.band_starts(first.shape[-2], size)
        if len(starts) < size:
            return call
        split = Split(-2, (*starts, first.shape[-2]))
        arguments = Part(self._bands.own(first.local, split), split), *call.arguments[1:]
        return Call(self._bands, call.name, call.function, arguments, call.options)

    def _on_whole(self, call: Call) -> Any:
        wholes: dict[int, tuple[Part, torch.Tensor]] = {}

        def gather(part: Part) -> torch.Tensor:
            if id(part) not in wholes:
                wholes[id(part)] = part, self._bands.whole(part)
            return wholes[id(part)][1]

        target = call.target
        shape = None if target is None else target.shape
        result = call.run(gather)
        if target is not None:
            written = gather(target)
            if written.shape != shape:
                raise Unsplittable(f"{self._name_layer()} changes a shape in place, by {call.name}")
            if target.split is not None:
                target.local.copy_(self._bands.own(written, target.split))
            if result is written:
                return target
        for part, whole in wholes.values():
            if part.split is not None and any(_shares(each, whole) for each in leaves([result])):
                self._note_copy(part.local, whole)
        return with_split(result, None)

    def _note_copy(self, source: torch.Tensor, copy: torch.Tensor) -> None:
        if not _shares(source, copy):
            storages = [source.untyped_storage(), copy.untyped_storage()]
            for storage in list(storages):
                storages += self._copies.get(storage, ())
            for storage in storages:
                self._copies[storage] = weakref.WeakSet(set(storages) - {storage})

    def _check_current(self, part: Part) -> None:
        if type(part.local) is torch.Tensor and part.local.untyped_storage() in self._stale:
            raise Unsplittable(
                f"{self._name_layer()} reads a tensor that was written through a view of other rows"
            )

    def _name_layer(self) -> str:
        frame = inspect.currentframe()
        while frame is not None:
            layer = frame.f_locals.get("self")
            if id(layer) in self._layers:
                return f"{self._layers[id(layer)]!r} ({type(layer).__name__})"
            frame = frame.f_back
        return "the VAE"


_running: contextvars.ContextVar[BandRun] = contextvars.ContextVar("towline_band_run")


def _make_call(
    name: str,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    options: Mapping[str, Any],
    has_rule: bool,
) -> Any:
    if (run := _running.get(None)) is not None:
        return run.call(name, function, arguments, options, has_rule)
    whole = {key: map_leaves(_outside_a_run, value) for key, value in options.items()}
    return function(*map_leaves(_outside_a_run, arguments), **whole)


def _outside_a_run(value: object) -> object:
    """Lets a model go on using a whole tensor that it has kept, such as a table that it cast."""
    if not isinstance(value, SplitTensor):
        return value
    if value.part.split is not None:
        raise InvalidArgumentError(
            "this tensor was kept from inside a shared decode or encode, and holds only one "
            "rank's rows (undo() the sharing to keep a layer's result)"
        )
    return value.part.local


def _shares(value: object, tensor: torch.Tensor) -> bool:
    return type(value) is torch.Tensor and value.untyped_storage() is tensor.untyped_storage()


def _eagerly() -> contextlib.AbstractContextManager[object]:
    """Makes compiled layers run eagerly, since their kernels know nothing of bands."""
    # If Dynamo has not been imported, nothing has been compiled. Importing it takes seconds.
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance
