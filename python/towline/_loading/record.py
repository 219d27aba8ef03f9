"""Records one load: which of a source's values each of a model's tensors gets."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.nn import Module

from .. import _core
from .._common.errors import MismatchError, NotFoundError
from .._model.gates import planning_a_load
from .._storage.modules import saved_tensors
from .._storage.slices import Positions
from .._storage.wrappers import is_dtensor, is_wrapper, unwrap
from . import values
from .configs import check_config
from .conversions import Conversion, ModelMustPause, convert, loader_call
from .libraries import is_library_model, named_tensors
from .lowering import stored_values, to_excerpt, to_formula
from .names import ModelNames, innermost, key_of
from .state_dict import Effect, StateDictOutcome, StateDictRecorder, has_own_loader
from .ties import find_ties, resolve_tie
from .values import Cast, IndexBox, LazyValue, Read

_log = logging.getLogger("towline")
# This holds the unused tensors last logged for each model, so that a reload does not repeat them.
_logged: "weakref.WeakKeyDictionary[Module, list[str]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class LoadRules:
    """The settings of one load."""

    cast: bool = False
    strict: bool = True
    # True if the source has whole tensors for DTensors, and false if it has this rank's shards.
    has_whole_tensors: bool = True
    skip: Sequence[str] = ()
    # Returns true if the caller fills the named tensor, by slices or by a transform. That tensor
    # then takes the source's tensor of the same name as it is stored, whatever its shape.
    is_caller_filled: Callable[[str], bool] = lambda _: False
    # These are the tensors' dtypes at set-up. A tensor that was cast since has its values cast too.
    dtypes: Mapping[str, torch.dtype] | None = None
    # True if the library has just made the model, which then needs no `load_state_dict`.
    is_fresh: bool = False
    # True if another thread may be running the model. `LoadRecord` may then raise `ModelMustPause`.
    is_running: bool = False
    # True if the source is a library's checkpoint, even though it carries no files.
    is_checkpoint: bool = False
    # This is the `_metadata` of a source that is a state dict. It holds the modules' versions.
    metadata: object = None


class LoadRecord:
    """Works out what each tensor gets. It reads only the values that the loader asks about.

    Given `rollback`, it may untie and recast the model's tensors, and pushes the callbacks that
    undo those changes onto that stack.
    """

    @planning_a_load()
    def __init__(
        self,
        model: Module,
        source: _core.Source,
        rules: LoadRules,
        rollback: contextlib.ExitStack | None = None,
        parameters: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        self._model, self._source, self._rules = model, source, rules
        self._parameters, self._rollback = parameters, rollback
        self._has_own_loader = not rules.is_fresh and has_own_loader(model)
        if rules.is_running and self._has_own_loader:
            # The loader's hooks may change the model's attributes for a moment.
            raise ModelMustPause
        self._find_tensors()
        self._names = ModelNames(model, self._tensors)
        self._stored = stored_values(source)
        self._by_name = self._names.match(self._stored)
        self._conversion: Conversion | None = None

        given = (name for name in self._tensors if key_of(name) in self._by_name)
        self._given_adapters = set(map(self._names.adapter_of, given))

        state = self._convert()
        untied = [self._resolve_tie(names, state) for names in self._ties]
        if any(untied):
            self._find_tensors()
        outcome = self._load(state)
        # `values` has what each tensor gets. Tensors in `kept` stay as they are, and any others are
        # missing.
        self.values = outcome.values
        self.kept: set[str] = set()
        self._effects = outcome.effects
        self._resolve_unwritten(outcome)
        self._check_unused(outcome)

    def _find_tensors(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        for name, tensor in saved_tensors(self._model, self._parameters).items():
            if not is_wrapper(tensor) or (
                self._rules.has_whole_tensors
                and is_dtensor(tensor)
                and not is_wrapper(tensor._local_tensor)
            ):
                self._tensors[name] = tensor
            else:
                self._tensors.update(unwrap({name: tensor}))
        self._ties = find_ties(self._tensors)
        self._caller_filled = self.tied_to(filter(self._rules.is_caller_filled, self._tensors))

    def _is_skipped(self, name: str) -> bool:
        return any(f".{pattern}." in f".{name}." for pattern in self._rules.skip)

    def _is_own_adapter(self, name: str) -> bool:
        """Returns true if the tensor belongs to an adapter of which the source has nothing."""
        adapter = self._names.adapter_of(name)
        return adapter is not None and adapter not in self._given_adapters

    def _lacks_any(self, state: Mapping[str, LazyValue], *, or_differs: bool) -> bool:
        """Returns true if copying by name would leave a tensor without values."""

        def fits(name: str) -> bool:
            value = state.get(key_of(name))
            if value is None:
                return self._is_skipped(name) or self._is_own_adapter(name)
            return not or_differs or value.shape == self._tensors[name].shape

        lacking = {
            name for name in self._tensors if name not in self._caller_filled and not fits(name)
        }
        for names in self._ties:
            if not lacking.issuperset(names):
                lacking.difference_update(names)
        return bool(lacking)

    def _convert(self) -> dict[str, LazyValue]:
        """Returns the state dict to load, converted by the model's library where that is needed."""
        inner, by_name = innermost(self._model), dict(self._by_name)
        if not is_library_model(inner):
            return by_name
        call = loader_call(inner)
        if call is not None and self._rules.strict:
            check_config(inner, call.files["config.json"], call.options, self._source)
        # The model's own state dict is loaded as it is, but a checkpoint goes through the library.
        is_checkpoint = self._rules.is_checkpoint or "config.json" in self._source.files()
        if not (
            self._rules.is_fresh
            or self._lacks_any(by_name, or_differs=True)
            or by_name.keys() - map(key_of, self._tensors)
            or (not self._caller_filled and is_checkpoint)
        ):
            return by_name
        # A model that has values is loaded in the default dtype, so that it need not pause.
        on_meta = (each for each in inner.parameters() if each.is_meta and each.itemsize == 2)
        dtype = next((each.dtype for each in on_meta), torch.get_default_dtype())
        stored = {self._names.bare_in_source(name): each for name, each in self._stored.items()}
        conversion = convert(inner, self._source, stored, dtype, self._rules.is_running)
        if conversion is None:
            return by_name
        if conversion.derived is not None and not self._rules.is_fresh:
            raise MismatchError(
                f"cannot load from {self._source.describe()}: the module {conversion.derived!r} "
                "keeps a part of its weights outside its parameters, as bitsandbytes keeps scales "
                "(make the model anew with towline.from_pretrained)"
            )
        self._conversion = conversion
        if self._rollback is not None and call is None:
            _match_library(inner, conversion, dtype, self._rollback)
        # Unconverted entries stay, for tensors, hooks and extra state that the library does not
        # know.
        refused = [*conversion.missing, *(conversion.defaults if self._rules.is_fresh else ())]
        missing = self._names.match(dict.fromkeys(refused))
        rest = {key: value for key, value in by_name.items() if key not in missing}
        return rest | self._names.match(conversion.values)

    def _resolve_tie(self, names: list[str], state: dict[str, LazyValue]) -> bool:
        wanted = [name for name in names if not self._is_skipped(name)]
        return resolve_tie(self._model, wanted, state, self._source, self._rollback)

    def _load(self, state: dict[str, LazyValue]) -> StateDictOutcome:
        if self._has_own_loader or (
            not self._rules.is_fresh and self._lacks_any(state, or_differs=False)
        ):
            unread = self._caller_filled | set(filter(self._is_skipped, self._tensors))
            recorder = StateDictRecorder(self._model, self._source, self._tensors, unread)
            return recorder.run(dict(state), self._rules.metadata)
        # `load_state_dict` would only copy by name, and doing that here is far quicker.
        outcome, keys = StateDictOutcome(), set()
        for name, tensor in self._tensors.items():
            keys.add(key := key_of(name))
            if (value := state.get(key)) is None:
                outcome.missing.add(key)
            elif name not in self._caller_filled:
                if tensor.dim() == 0 and value.shape == (1,):
                    value = values.cut(value, IndexBox((0,), (), ()))
                outcome.values[name] = value
        outcome.unexpected = [key for key in state if key not in keys]
        return outcome

    def _resolve_unwritten(self, outcome: StateDictOutcome) -> None:
        for names in self._ties:
            if found := [self.values[name] for name in names if name in self.values]:
                self.values.update(dict.fromkeys(names, found[0]))
        defaults = self._names.match(self._conversion.defaults) if self._conversion else {}
        for name, tensor in self._tensors.items():
            key = key_of(name)
            if name in self.values or name in self._caller_filled or self._is_skipped(name):
                continue
            # A part of a tensor subclass is missing if the whole is.
            is_missing = key in outcome.missing or key.rpartition(".")[0] in outcome.missing
            if key in defaults and (tensor.is_meta or _core.is_streamed(tensor)):
                self.values[name] = values.constant(defaults[key])
            elif self._is_own_adapter(name) and (original := self._untrained_original(name)):
                self.values[name] = self.values[original]
            elif key in defaults or self._is_own_adapter(name) or not is_missing:
                if tensor.is_meta:
                    self._refuse_missing(key)
                self.kept.add(name)
            # The engine refuses the other missing tensors itself, but would fill this one by name.
            elif name in self._stored:
                self._refuse_missing(key)
        for key in sorted(outcome.missing):
            path, _, leaf = key.rpartition(".")
            if leaf != "_extra_state" or not self._rules.strict or self._is_skipped(key):
                continue
            # Extra state can have been published only if it is a tensor.
            if isinstance(self._model.get_submodule(path).get_extra_state(), torch.Tensor):
                self._refuse_missing(key)

    def _untrained_original(self, name: str) -> str | None:
        """Returns the tensor that PEFT copied to make `name`, unless the copy has been trained."""
        original = self._names.original_of(name)
        if original is None or original not in self.values:
            return None
        pair = self._tensors[name], self._tensors[original]
        if pair[0].is_meta:
            return original
        has_values = not any(each.is_meta or _core.is_streamed(each) for each in pair)
        return original if has_values and torch.equal(*pair) else None

    def _refuse_missing(self, key: str) -> None:
        raise NotFoundError(
            f"cannot load from {self._source.describe()}: the source has no tensor {key!r} that "
            "the model's loader takes"
        )

    def _check_unused(self, outcome: StateDictOutcome) -> None:
        unused = outcome.unexpected
        if conversion := self._conversion:
            # The library deliberately ignores the keys that it neither converted nor reported.
            reported = self._names.match(dict.fromkeys(conversion.unexpected))
            converted = self._names.match(conversion.values)
            taken = self._by_name.keys() - unused
            unused = [key for key in unused if key in converted]
            unused += [key for key in reported if key not in taken]
        if not unused or self._rules.skip:
            return
        unused = sorted(map(self._names.bare_in_source, unused))
        if self._rules.strict:
            names = list(map(self._names.bare, self._tensors))
            _core.check_unused(self._source, unused, names, self._names.prefix)
        if _logged.get(self._model) != unused:
            _logged[self._model] = unused
            _log.warning(
                "the model has no use for %d of the tensors of %s, such as %r",
                *(len(unused), self._source.describe(), unused[0]),
            )

    def tied_to(self, names: Iterable[str]) -> set[str]:
        """Returns `names`, together with the other names of the same tensors."""
        given = set(names)
        return given.union(*(tie for tie in self._ties if given.intersection(tie)))

    def stored_name(self, name: str) -> str:
        """Returns the name under which the source stores the model's tensor `name`."""
        value = self._by_name.get(key_of(name))
        return value.name if isinstance(value, Read) else name

    def value_for(self, name: str, dtype: torch.dtype) -> LazyValue | None:
        """Returns the tensor's value, cast to `dtype` if the rules allow that.

        If they do not, the engine finds the mismatch and reports it.
        """
        value = self.values.get(name)
        if value is None and name in self._caller_filled:
            return self._by_name.get(key_of(name))
        if isinstance(value, Cast) and value.implicit:
            value = value.of
        is_recast = (self._rules.dtypes or {}).get(name, dtype) != dtype
        return values.cast(value, dtype) if value and (self._rules.cast or is_recast) else value

    def lower(
        self,
        tensors: Mapping[str, torch.Tensor],
        positions: Positions | None = None,
        but: Container[str] = (),
    ) -> _core.LoweredRecord:
        """Returns the engine's recipes and formulas for `tensors`, except those named in `but`.

        A tensor that has an entry in `positions` is a shard.
        """
        wanted = {}
        for name, tensor in tensors.items():
            if name not in but and (value := self.value_for(name, tensor.dtype)) is not None:
                if positions and name in positions and not values.is_plannable(value):
                    origin, whole = positions[name]
                    if list(value.shape) == whole:
                        value = values.cut(value, IndexBox.at(origin, tensor.shape))
                wanted[name] = value
        return lower(wanted)

    def prepare_effects(self) -> Effect:
        """Reads what the loader sets besides tensors, and returns a function that applies it."""
        prepared = [] if self._caller_filled else [effect() for effect in self._effects]

        def apply() -> None:
            # If the caller fills some tensors, the effects may read them, so they are prepared only
            # now.
            for effect in prepared or [effect() for effect in self._effects]:
                effect()

        return apply


def lower(wanted: Mapping[str, LazyValue]) -> _core.LoweredRecord:
    record = _core.LoweredRecord()
    for name, value in wanted.items():
        if not values.is_plannable(value):
            record.add_formula(name, to_formula(value))
        elif not (isinstance(value, Read) and value.is_whole and value.name == name):
            record.add_recipe(name, to_excerpt(value))
    return record


def _match_library(
    model: Module, conversion: Conversion, dtype: torch.dtype, rollback: contextlib.ExitStack
) -> None:
    """Gives a model that was built on `meta` the dtypes and buffers that its library would.

    A library keeps some modules in float32, and computes buffers that a cast of the model rounds.
    """
    tensors = list(named_tensors(model))
    is_on_meta = any(tensor.is_meta for *_, tensor in tensors)
    for name, module, leaf, tensor in tensors:
        if name in conversion.in_float32 and tensor.is_meta and tensor.dtype == dtype:
            rollback.callback(setattr, tensor, "data", tensor.data)
            tensor.data = tensor.data.float()
        own = conversion.unsaved.get(name)
        if own is not None and is_on_meta and (tensor.is_meta or tensor.dtype != own.dtype):
            rollback.callback(setattr, module, leaf, tensor)
            setattr(module, leaf, own.clone() if tensor.is_meta else own.to(tensor.device))
