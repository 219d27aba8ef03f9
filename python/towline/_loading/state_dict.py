"""Records `load_state_dict`, with its hooks, and leaves the model as it was."""

import contextlib
import copy
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _core
from .._common.errors import InvalidArgumentError, MismatchError
from .._storage.views import parameter_if
from .._storage.wrappers import is_dtensor, is_wrapper, rewrap, unwrap
from . import values
from .lowering import to_formula
from .names import key_of
from .placeholders import Placeholder, Recording
from .values import LazyValue

_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")
# The hooks of these packages manage memory and change no value. They would fail on placeholders.
_BOOKKEEPING = ("towline.", "torch.distributed.fsdp.")
# The loaders of these packages only copy by name, as long as every key matches.
_PLAIN = (
    "torch.nn.modules.",
    "torch.nn.utils.",
    "torch.distributed.",
    "torch._dynamo.",
    "towline.",
)

Effect = Callable[[], object]


@dataclass
class StateDictOutcome:
    """The record of one call of `load_state_dict`."""

    # This has the value of each tensor that the call would write, by the model's name for it.
    values: dict[str, LazyValue] = field(default_factory=dict)
    missing: set[str] = field(default_factory=set)
    unexpected: list[str] = field(default_factory=list)
    # An effect is a change besides the tensors. Each function reads from the source, and returns
    # one.
    effects: list[Callable[[], Effect]] = field(default_factory=list)


def _module_of(code: Any) -> str:
    """Returns the name of the Python module that defines a hook or a method, with a final dot."""
    code = getattr(code, "hook", code)
    return f"{getattr(getattr(code, 'func', code), '__module__', '')}."


def has_extra_state(module: Module) -> bool:
    return type(module).set_extra_state is not Module.set_extra_state


def has_own_loader(model: Module) -> bool:
    """Returns true if the model's `load_state_dict` may do more than copy the keys that match."""
    code: list[Any] = [type(model).load_state_dict]
    for module in model.modules():
        code += [module._load_from_state_dict, type(module).set_extra_state]
        for hooks in _HOOKS:
            code += getattr(module, hooks).values()
    return not all(_module_of(each).startswith(_PLAIN) for each in code)


def _attributes_of(module: Module) -> list[Any]:
    """Returns the module's `__dict__` and the containers in it, such as its `_parameters`."""
    held = (each for each in vars(module).values() if type(each) in (dict, OrderedDict, list, set))
    return [vars(module), *held]


def _is_unchanged(now: Any, before: Any) -> bool:
    if len(now) != len(before) or isinstance(now, set):
        return len(now) == len(before) and now == before
    if isinstance(now, list):
        return all(a is b for a, b in zip(now, before, strict=True))
    return all(key in before and before[key] is item for key, item in now.items())


def _apply(container: Any, before: Any, after: Any) -> None:
    """Makes the changes that turn `before` into `after`, and leaves a dict's other keys alone."""
    if isinstance(container, dict):
        for key in before.keys() - after.keys():
            container.pop(key, None)
        container.update({k: v for k, v in after.items() if k not in before or before[k] is not v})
    elif isinstance(container, list):
        container[:] = after
    else:
        container.clear()
        container.update(after)


class StateDictRecorder:
    """Records one call of `load_state_dict`."""

    def __init__(
        self,
        model: Module,
        source: _core.Source,
        tensors: Mapping[str, torch.Tensor],
        caller_filled: Set[str],
    ) -> None:
        self._model, self._source = model, source
        self._tensors, self._caller_filled = tensors, caller_filled
        self._recording = Recording(source)
        self._outcome = StateDictOutcome()
        self._before: dict[int, LazyValue] = {}
        self._extra_states: list[tuple[Module, Any]] = []

    def run(self, state: dict[str, LazyValue], metadata: object) -> StateDictOutcome:
        recording, outcome = self._recording, self._outcome
        try:
            self._make_stand_ins(state)
            given: Any = OrderedDict((k, recording.placeholder(v)) for k, v in state.items())
            given._metadata = metadata
            # An override of `load_state_dict` need not return what PyTorch's reports.
            reports: list[Any] = []
            with (
                self._instrumented(),
                self._model.register_load_state_dict_post_hook(
                    lambda _, keys: reports.append(keys)
                ),
                self._undone() as changes,
                recording.running(),
            ):
                result = self._model.load_state_dict(given, strict=False)
            self._collect(changes)
            unwritten = [name for name in self._tensors if name not in outcome.values]
            missing, unexpected = result or (reports[-1] if reports else (unwritten, []))
            outcome.missing, outcome.unexpected = set(map(key_of, missing)), list(unexpected)
        except RuntimeError as error:
            raise MismatchError(f"cannot load from {self._source.describe()}: {error}") from error
        finally:
            recording.close()
        return outcome

    def _stand_in_for(self, tensor: torch.Tensor, may_change: bool = True) -> Placeholder:
        known = self._recording.stand_in(tensor) if id(tensor) in self._before else None
        if isinstance(known, Placeholder):
            return known
        value = self._before[id(tensor)] = values.constant(tensor, may_change)
        if not is_dtensor(tensor):
            return self._recording.make_stand_in(tensor, value)
        self._recording.replace(tensor, stand_in := self._recording.placeholder(value))
        return stand_in

    def _make_stand_ins(self, state: dict[str, LazyValue]) -> None:
        """Gives each tensor a stand-in, and removes the keys that the loader would not know."""
        for name, tensor in self._tensors.items():
            # A tensor that the caller fills is read only afterwards, so it needs no copy of its old
            # values.
            self._stand_in_for(tensor, may_change=name not in self._caller_filled)
            if name in self._caller_filled:
                state.pop(key_of(name), None)
        named = self._model.named_parameters(remove_duplicate=False)
        for name, tensor in itertools.chain(named, self._model.named_buffers()):
            if not is_wrapper(tensor) or self._tensors.get(name) is tensor:
                continue
            parts = {
                part: self._stand_in_for(inner) for part, inner in unwrap({name: tensor}).items()
            }
            whole = parts[name] if is_dtensor(tensor) and name in parts else None
            self._recording.replace(tensor, rewrap(name, tensor, parts) if whole is None else whole)
            for part, stand_in in parts.items():
                value = state.get(key_of(part))
                if value and (value.dtype, value.shape) == (stand_in.dtype, stand_in.shape):
                    stand_in.assign(state.pop(key_of(part)))
        for module in self._model.modules():
            held = itertools.chain(vars(module).values(), module._buffers.values())
            for tensor in (each for each in held if type(each) is torch.Tensor):
                if _core.storage_id(tensor) and self._recording.stand_in(tensor) is tensor:
                    self._stand_in_for(tensor)

    @contextlib.contextmanager
    def _instrumented(self) -> Iterator[None]:
        """Removes the bookkeeping hooks for a while, and defers each `set_extra_state`."""
        with contextlib.ExitStack() as rollback:
            for module in self._model.modules():
                own = vars(module)
                for name in _HOOKS:
                    hooks = own[name].items()
                    kept = {k: v for k, v in hooks if not _module_of(v).startswith(_BOOKKEEPING)}
                    if len(kept) < len(hooks):
                        rollback.callback(own.__setitem__, name, own[name])
                        own[name] = OrderedDict(kept)
                if has_extra_state(module):
                    rollback.callback(own.pop, "set_extra_state")
                    own["set_extra_state"] = functools.partial(self._defer_extra_state, module)
            yield

    def _defer_extra_state(self, module: Module, state: Any) -> None:
        self._extra_states.append((module, state))

    @contextlib.contextmanager
    def _undone(self) -> Iterator[list[tuple[Any, Any, Any]]]:
        """Undoes changes to the modules' attributes, and lists each as (container, old, new)."""
        containers = (each for module in self._model.modules() for each in _attributes_of(module))
        copies = [(each, copy.copy(each)) for each in containers]
        changes: list[tuple[Any, Any, Any]] = []
        try:
            yield changes
        finally:
            for container, before in copies:
                if not _is_unchanged(container, before):
                    changes.append((container, before, after := copy.copy(container)))
                    _apply(container, after, before)

    def _collect(self, changes: list[tuple[Any, Any, Any]]) -> None:
        recording, outcome = self._recording, self._outcome
        saved = {id(tensor) for tensor in self._tensors.values()}
        # If a hook replaces a tensor with one of the same shape, the old tensor is loaded in place.
        for _, before, after in changes:
            for key, old in before.items() if isinstance(before, dict) else ():
                new = after.get(key)
                if new is not old and id(old) in saved and getattr(new, "shape", 0) == old.shape:
                    recording.as_placeholder(old).data = new
                    after[key] = old
        for name, tensor in self._tensors.items():
            if (value := recording.value_of(tensor)) is self._before[id(tensor)]:
                continue
            if name in self._caller_filled:
                raise InvalidArgumentError(
                    f"a load hook changes {name!r}, which `slices` or `transform` fills"
                )
            outcome.values[name] = value
        for real, stand_in in recording.stand_ins():
            is_other = id(real) not in saved and isinstance(stand_in, Placeholder)
            if is_other and recording.value_of(real) is not self._before.get(id(real)):
                self._add_effect(functools.partial(_overwrite, real), stand_in.clone())
        for container, before, after in changes:
            self._add_effect(functools.partial(_apply, container, before), after)
        for module, state in self._extra_states:
            self._add_effect(module.set_extra_state, state)

    def _add_effect(self, change: Callable[[Any], object], argument: Any) -> None:
        """Adds an effect that calls `change(argument)`, with real tensors for its placeholders."""
        source, makers = self._source, {}
        for each in tree_leaves(argument):
            if isinstance(each, Placeholder):
                makers[id(each)] = self._maker_of(each)

        def real(item: Any, made: dict[int, Callable[[], torch.Tensor]]) -> Any:
            has_any = any(isinstance(each, Placeholder) for each in tree_leaves(item))
            return tree_map_only(Placeholder, lambda p: made[id(p)](), item) if has_any else item

        def prepare() -> Effect:
            made = {key: maker(source) for key, maker in makers.items()}
            if isinstance(argument, dict):  # Items that have no placeholder keep their identity.
                return lambda: change({key: real(item, made) for key, item in argument.items()})
            return lambda: change(real(argument, made))

        self._outcome.effects.append(prepare)

    def _maker_of(self, tensor: Placeholder) -> Callable[[_core.Source], Callable[[], Any]]:
        for real, stand_in in self._recording.stand_ins():
            is_plain = isinstance(stand_in, Placeholder) and not is_wrapper(real)
            if is_plain and tensor.is_view_of(stand_in):  # type: ignore[arg-type]
                make_view = functools.partial(_view_like, real, tensor)
                return lambda _: make_view
        formula = to_formula(tensor.value())

        def read(source: _core.Source) -> Callable[[], Any]:
            real = parameter_if(tensor, _core.evaluate(source, formula).to(tensor.device))
            return lambda: real

        return read


def _overwrite(tensor: torch.Tensor, new: torch.Tensor) -> None:
    if tensor.shape == new.shape and tensor.dtype == new.dtype:
        with torch.inference_mode():
            tensor.copy_(new)
    else:
        tensor.data = new


def _view_like(base: torch.Tensor, view: Placeholder) -> torch.Tensor:
    offset = base.storage_offset() + view.storage_offset()
    return base.detach().as_strided(view.shape, view.stride(), offset)
