"""Defines tensors that hold no data, and records what a loader does to them."""

import contextlib
import math
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from .. import _core
from .._common.errors import InvalidArgumentError
from .._storage.views import byte_range, dense_like, is_dense, meta_like, parameter_if
from . import values
from .lowering import are_equal, evaluate
from .values import LazyValue, OpCall, OpResult, aten

_CPU = torch.device("cpu")
# These views only set a flag, which PyTorch ignores inside `__torch_dispatch__`.
_EAGER_FORMS = {
    aten._neg_view.default: aten.neg.default,
    aten._conj.default: aten._conj_physical.default,
}
# Like `.data`, these let code write to a tensor without raising its version count.
_UNCOUNTED = ("numpy", "__array__", "data_ptr", "untyped_storage")
# A check repeats a loader's query on another source, and returns true if the answer is the same.
ValueCheck = Callable[[_core.Source], bool]


@dataclass(eq=False)
class _LazyStorage:
    """The storage of a placeholder and its views. It holds `value` densely, with `strides`."""

    recording: "Recording"
    value: LazyValue
    strides: values.Dims
    # This is true once the storage is viewed as another dtype. That view would miss a write.
    is_sealed: bool = False


class Placeholder(torch.Tensor):
    """A tensor with a dtype, a shape and strides, but no data.

    If it outlives its recording, each use of it reads the source.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _storage: _LazyStorage
    # This tensor on `meta` gives the placeholder's shape, strides and offset in that storage.
    _meta: torch.Tensor

    @staticmethod
    def __new__(cls: Any, storage: Any, meta: Any = None, device: Any = _CPU, **kept: Any) -> Any:
        if meta is None:  # accelerate makes a parameter as `type(old)(new, requires_grad=...)`.
            return torch.nn.Parameter(storage, **kept)
        self = torch.Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        self._storage, self._meta = storage, meta
        return self

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        first = arguments[0] if arguments else None
        if operator in (aten.detach.default, aten.alias.default) and isinstance(first, cls):
            return cls(first._storage, first._meta, first.device)
        first = next(each for each in tree_leaves((arguments, keywords)) if isinstance(each, cls))
        with torch._C.DisableTorchFunction():
            return first._storage.recording.record(
                operator, arguments, keywords or {}, first.device
            )

    def value(self) -> LazyValue:
        return values.view_of(self._storage.value, self._storage.strides, self._meta)

    def assign(self, new: LazyValue) -> None:
        storage = self._storage
        if storage.is_sealed:
            raise InvalidArgumentError(
                "the model's loader writes to a tensor that it also views as another dtype"
            )
        storage.value, storage.strides = values.overwrite(
            storage.value, storage.strides, self._meta, new
        )

    def is_view_of(self, base: "Placeholder") -> bool:
        """Returns true if the two share a storage, and `base` covers all of it."""
        is_all = base.numel() == math.prod(self._storage.value.shape) and is_dense(base)
        return self._storage is base._storage and is_all

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, new: torch.Tensor) -> None:
        other = self._storage.recording.as_placeholder(new)
        with torch._C.DisableTorchFunction():
            torch._C.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]
        self._storage, self._meta = other._storage, other._meta

    def tolist(self) -> Any:
        return self._storage.recording.materialize(self).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._storage.recording.materialize(self).numpy()
        array.flags.writeable = False  # It is a copy, so a write would be lost.
        return array

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return parameter_if(self, self.detach().clone())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<placeholder of {self.dtype}{list(self.shape)}>"


class Recording:
    """Makes placeholders for one source, and remembers each query of their values."""

    def __init__(self, source: _core.Source) -> None:
        self._source = source
        self.value_checks: list[ValueCheck] = []
        self._is_open = True
        # These map a real tensor's id, and its storage's, to the placeholder that takes its writes.
        self._stand_ins: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._by_storage: dict[int, list[tuple[torch.Tensor, _LazyStorage]]] = {}
        # The loader made these tensors empty or zero, so their contents need not be copied.
        self._blank: MutableMapping[torch.Tensor, None] = WeakIdKeyDictionary()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Makes this thread's PyTorch calls use each real tensor's stand-in, if it has one."""
        with torch.inference_mode(False), torch.no_grad(), _Substitution(self):
            yield

    @contextlib.contextmanager
    def allowing_subclasses(self) -> Iterator[None]:
        """Lets a loader make a tensor subclass from a placeholder, as bitsandbytes does.

        PyTorch cannot do that. So the instance is made on `meta`, with the placeholder as its
        stand-in.
        """
        original = torch.Tensor._make_subclass

        def make(kind: Any, data: torch.Tensor, *rest: Any, **named: Any) -> Any:
            found = self.stand_in(data)
            if not isinstance(found, Placeholder):
                return original(kind, data, *rest, **named)
            made = original(kind, dense_like(found._meta), *rest, **named)
            self.replace(made, found.detach())
            return made

        with mock.patch.object(torch.Tensor, "_make_subclass", staticmethod(make)):
            yield

    def close(self) -> None:
        self._is_open = False
        self._stand_ins.clear()
        self._by_storage.clear()

    def placeholder(self, value: LazyValue, like: Any = None, device: Any = _CPU) -> Placeholder:
        """Returns a placeholder for `value`. It has the strides of `like`, or is row-major."""
        meta = torch.empty(value.shape, dtype=value.dtype, device="meta") if like is None else like
        made: Placeholder = Placeholder(_LazyStorage(self, value, meta.stride()), meta, device)
        return made

    def make_stand_in(self, real: torch.Tensor, value: LazyValue) -> Placeholder:
        """Gives `real`, and every view of it, a stand-in that holds `value`."""
        device = _CPU if real.is_meta else real.device
        stand_in = self.placeholder(value, dense_like(real), device)
        self.replace(real, stand_in)
        if real.numel() and is_dense(real):
            self._by_storage.setdefault(_core.storage_id(real), []).append(
                (real, stand_in._storage)
            )
        return stand_in

    def replace(self, real: torch.Tensor, stand_in: torch.Tensor) -> None:
        self._stand_ins[id(real)] = real, stand_in

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the stand-in for `tensor`, or `tensor` itself if it has none."""
        if known := self._stand_ins.get(id(tensor)):
            return known[1]
        for base, storage in self._by_storage.get(_core.storage_id(tensor), ()):
            (start, end), (low, high) = byte_range(tensor), byte_range(base)
            if start >= high or end <= low:
                continue
            if start < low or end > high or tensor.dtype != base.dtype:
                raise InvalidArgumentError(
                    "the model's loader uses a view that spans tensors, or has another dtype"
                )
            offset = (start - low) // base.itemsize
            meta = meta_like(base).as_strided(tensor.shape, tensor.stride(), offset)
            view: Placeholder = Placeholder(storage, meta, _CPU if base.is_meta else base.device)
            return view
        return tensor

    def as_placeholder(self, tensor: torch.Tensor) -> Placeholder:
        """Returns the stand-in for a tensor that is to be written or aliased, made if need be."""
        found = self.stand_in(tensor)
        if not isinstance(found, Placeholder):
            base = tensor if tensor._base is None else tensor._base
            is_blank = base in self._blank and base._version == 0
            value = values.zeros(base.dtype, base.shape) if is_blank else _copy(base)
            self.make_stand_in(base, value)
            found = self.stand_in(tensor)
        if not isinstance(found, Placeholder):
            raise InvalidArgumentError("the model's loader writes to a view of a tensor with gaps")
        return found

    def stand_ins(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns a pair of each real tensor and its stand-in."""
        return list(self._stand_ins.values())

    def value_of(self, tensor: torch.Tensor) -> LazyValue:
        found = self.stand_in(tensor)
        return found.value() if isinstance(found, Placeholder) else _copy(found)

    def materialize(self, tensor: Placeholder) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            shown: torch.Tensor = self._run_on_values(torch.clone, (tensor,), {})
        return shown

    def record(self, operator: Any, arguments: Any, keywords: Any, device: torch.device) -> Any:
        """Records a call of `operator` on placeholders, and returns its result."""
        if operator is aten.equal.default:
            pair = [self.value_of(each) for each in arguments]
            equal = are_equal(self._source, *pair)
            self.value_checks.append(lambda source: are_equal(source, *pair) == equal)
            return equal
        if operator._schema.is_mutable:
            return self._record_write(operator, arguments, keywords)
        if not self._is_open or torch.Tag.nondeterministic_seeded in operator.tags:
            return self._run_on_values(operator, arguments, keywords)
        try:
            results = _on_meta(operator, arguments, keywords)
        except RuntimeError:
            # The operator needs values, as `item` does. An invalid call fails again on the values.
            return self._run_on_values(operator, arguments, keywords)
        return self._record_results(operator, arguments, keywords, results, device)

    def _record_results(
        self, operator: Any, arguments: Any, keywords: Any, results: Any, device: torch.device
    ) -> Any:
        metas = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor)]
        first, device = arguments[0], keywords.get("device") or device
        if device.type == "meta":
            return results
        if (
            metas
            and isinstance(first, Placeholder)
            and _core.storage_id(metas[0]) == _core.storage_id(first._meta)
        ):
            if metas[0].dtype == first.dtype and not (metas[0].is_conj() or metas[0].is_neg()):
                return tree_map_only(
                    torch.Tensor, lambda meta: Placeholder(first._storage, meta, device), results
                )
            dense = values.call(aten.contiguous.default, first.shape, first.value())
            step = OpCall(_EAGER_FORMS.get(operator, operator), (dense, *arguments[1:]), keywords)
            other = self.placeholder(
                OpResult(results.dtype, tuple(results.shape), step), None, device
            )
            first._storage.is_sealed = other._storage.is_sealed = True
            return other
        given, named = tree_map_only(torch.Tensor, self.value_of, (arguments, keywords))
        if simple := _simplified(operator, given, results):
            return self.placeholder(simple, results, device)
        step = OpCall(operator, tuple(given), named, len(metas))
        indices = iter(range(len(metas)))

        def result(meta: torch.Tensor) -> Placeholder:
            value = OpResult(meta.dtype, tuple(meta.shape), step, next(indices))
            return self.placeholder(value, dense_like(meta), device)

        return tree_map_only(torch.Tensor, result, results)

    def _record_write(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        schema = operator._schema
        given = dict(zip((each.name for each in schema.arguments), arguments, strict=False))
        given |= keywords
        written = [each.name for each in schema.arguments if each.is_write]
        target = given[written[0]]
        if not self._is_open and not isinstance(target, Placeholder):
            shown = tree_map_only(Placeholder, self.materialize, (arguments, keywords))
            return operator(*shown[0], **shown[1])
        if operator is aten.resize_.default and list(target.shape) == list(given["size"]):
            return target  # PyTorch's observers do this to every buffer that they load.
        is_simple = len(written) == len(schema.returns) == 1 and isinstance(target, torch.Tensor)
        if not (self._is_open and is_simple) or torch.Tag.inplace_view in operator.tags:
            raise InvalidArgumentError(f"cannot record the loader's call of {operator}")
        shape = tuple(target.shape)
        if _on_meta(operator, arguments, keywords).shape != shape:
            raise InvalidArgumentError(f"the loader's call of {operator} resizes its output")
        stand_in = self.as_placeholder(target)
        if operator is aten.copy_.default:
            new = self.value_of(arguments[1])
            if new.shape != shape:
                new = values.call(aten.expand.default, shape, new, list(shape))
            stand_in.assign(values.cast(new, target.dtype, implicit=True))
            return target
        given = tree_map_only(torch.Tensor, self.value_of, given)
        given[written[0]] = values.call(aten.clone.default, shape, stand_in.value())
        new = OpResult(target.dtype, shape, OpCall(operator, (), given))
        # The value is fixed now, or each fetch would draw new random numbers.
        if torch.Tag.nondeterministic_seeded in operator.tags:
            new = values.constant(evaluate(self._source, new))
        stand_in.assign(new)
        return target

    def _run_on_values(self, operator: Any, arguments: Any, keywords: Any) -> Any:
        """Calls `operator` on real values, and adds a check that later sources answer alike."""
        given = tree_map_only(torch.Tensor, self.value_of, (arguments, keywords))

        def answer(source: _core.Source) -> Any:
            real, named = evaluate(source, given)
            return operator(*real, **named)

        first = answer(self._source)
        if self._is_open:
            kept = tree_map_only(torch.Tensor, torch.clone, first)
            self.value_checks.append(lambda source: _are_same_answers(answer(source), kept))
        return first


def _copy(tensor: torch.Tensor) -> LazyValue:
    return values.constant(tensor.detach().clone())


def _are_same_answers(first: Any, second: Any) -> bool:
    pairs = zip(tree_leaves(first), tree_leaves(second), strict=True)
    return all(torch.equal(a, b) if isinstance(a, torch.Tensor) else a == b for a, b in pairs)


def _on_meta(operator: Any, arguments: Any, keywords: Any) -> Any:
    def meta(tensor: torch.Tensor) -> torch.Tensor:
        return tensor._meta if isinstance(tensor, Placeholder) else meta_like(tensor)

    given, named = tree_map_only(torch.Tensor, meta, (arguments, keywords))
    return operator(*given, **(named | {"device": "meta"} if "device" in named else named))


def _simplified(operator: Any, given: Any, result: Any) -> LazyValue | None:
    """Returns a simple form of the result, if the operator only moves or casts elements."""
    if operator in (aten._to_copy.default, aten.clone.default):
        return values.cast(given[0], result.dtype)
    if operator is aten.constant_pad_nd.default and not any(given[1]):
        return values.cast(given[0], result.dtype)
    if operator in (aten.zeros_like.default, aten.empty_like.default, aten.new_empty.default):
        return values.zeros(result.dtype, result.shape)
    if operator not in (aten.cat.default, aten.stack.default) or result.numel() == 0:
        return None
    dim = (given[1] if len(given) > 1 else 0) % result.dim()
    parts = [values.cast(part, result.dtype) for part in given[0] if 0 not in part.shape]
    if operator is aten.stack.default:
        parts = [values.unsqueeze(part, dim) for part in parts]
    return values.join(parts, dim)


class _Substitution(TorchFunctionMode):
    """Keeps the loader from touching the real tensors that have stand-ins."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, function: Any, _types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        recording, keywords = self._recording, keywords or {}
        if recording._stand_ins:
            arguments, keywords = tree_map_only(
                torch.Tensor, recording.stand_in, (arguments, keywords)
            )
        name = getattr(function, "__name__", "")
        if name == "__set__" and function.__self__ is torch._C.TensorBase.data:
            if any(isinstance(each, Placeholder) for each in arguments):
                recording.as_placeholder(arguments[0]).data = arguments[1]
                return None
        elif name in ("tolist", "numpy", "__deepcopy__") and isinstance(arguments[0], Placeholder):
            return getattr(arguments[0], name)(*arguments[1:])
        is_data = name == "__get__" and function.__self__ is torch._C.TensorBase.data
        if (is_data or name in _UNCOUNTED) and isinstance(arguments[0], torch.Tensor):
            base = arguments[0]._base
            recording._blank.pop(arguments[0] if base is None else base, None)
        result = function(*arguments, **keywords)
        is_new = function in (torch.empty, torch.zeros, torch.empty_like, torch.zeros_like)
        if is_new and type(result) is torch.Tensor and not result.is_meta:
            recording._blank[result] = None
        return result
