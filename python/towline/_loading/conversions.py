"""Records how a model's library converts a source's tensors, once for each source layout."""

import copy
import logging
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from .. import _core
from .._common.errors import CancelledError, ConnectionError, ResourceError, TimeoutError
from .._storage.wrappers import unwrap
from .libraries import LibraryLoad, StubFolder, library_of, load_on_placeholders, named_tensors
from .on_meta import LoadedTensors
from .placeholders import Placeholder, ValueCheck
from .values import Cast, LazyValue

_log = logging.getLogger("towline")


class ModelMustPause(Exception):
    """Recording would disturb a pass that is running, so it must be done between passes."""


@dataclass
class Conversion:
    """The result of a library's loading one source layout, under the model's names."""

    values: dict[str, LazyValue] = field(default_factory=dict)
    # The library keeps these tensors in float32, whatever dtype is asked for.
    in_float32: set[str] = field(default_factory=set)
    # The library gives these values to tensors that it does not expect from the source.
    defaults: dict[str, torch.Tensor] = field(default_factory=dict)
    # These buffers are computed by the model, and no checkpoint holds them.
    unsaved: dict[str, torch.Tensor] = field(default_factory=dict)
    # The library found nothing in the source for these tensors of the model.
    missing: set[str] = field(default_factory=set)
    # The library neither takes these tensors of the source nor knows to ignore them.
    unexpected: list[str] = field(default_factory=list)
    # This is the path of a module that keeps source values where no later load would replace them.
    derived: str | None = None
    value_checks: list[ValueCheck] = field(default_factory=list)


@dataclass
class LoaderCall:
    """How `towline.from_pretrained` called the library for a model."""

    files: Mapping[str, bytes]
    options: Mapping[str, Any]


@dataclass
class _CachedConversion:
    call: LoaderCall | None = None
    key: object = None
    # This is None before the first recording, and if the library could not load that layout.
    conversion: Conversion | None = None


_cache: "weakref.WeakKeyDictionary[Module, _CachedConversion]" = weakref.WeakKeyDictionary()


def read_conversion(loaded: LibraryLoad, tensors: LoadedTensors) -> Conversion:
    """Reads the conversion from a loaded model. It leaves out the tensors that were missing."""
    conversion = Conversion(
        missing=loaded.missing,
        unexpected=loaded.unexpected,
        derived=tensors.find_derived(),
        value_checks=loaded.recording.value_checks,
    )
    for name, module, leaf, tensor in named_tensors(loaded.model):
        for part, inner in unwrap({name: loaded.recording.stand_in(tensor)}).items():
            stand_in = loaded.recording.stand_in(inner)
            if leaf in module._non_persistent_buffers_set:
                if not isinstance(stand_in, Placeholder):
                    conversion.unsaved[part] = inner
            elif isinstance(stand_in, Placeholder):
                conversion.values[part] = stand_in.value()
            elif name not in loaded.missing and not inner.is_meta:
                conversion.defaults[part] = inner.detach()
    return conversion


def remember(model: Module, call: LoaderCall, source: _core.Source, made: Conversion) -> None:
    _cache[model] = _CachedConversion(call, (source.entries(), None), made)


def loader_call(model: Module) -> LoaderCall | None:
    """Returns how `towline.from_pretrained` made the model, or None if it did not."""
    return _cache[model].call if model in _cache else None


def convert(
    model: Module,
    source: _core.Source,
    stored: Mapping[str, LazyValue],
    dtype: torch.dtype,
    is_running: bool,
) -> Conversion | None:
    """Returns what `from_pretrained` would give `model`, or None if the library cannot load it.

    For a model that the program built, the library loads in `dtype`. The casts to `dtype` are then
    removed from the result, because only the caller may allow a cast.
    """
    cached = _cache.setdefault(model, _CachedConversion())
    key = source.entries(), None if cached.call else dtype
    known = cached.conversion
    if cached.key == key and (known is None or all(check(source) for check in known.value_checks)):
        return known
    # The library makes the dtype that it loads in the whole process's default for a moment.
    if is_running and (cached.call or dtype != torch.get_default_dtype()):
        raise ModelMustPause
    try:
        cached.conversion = _record(model, cached.call, source, stored, dtype)
    except (CancelledError, ConnectionError, MemoryError, ResourceError, TimeoutError):
        raise  # These errors do not show what the library can load, so they are not cached.
    except Exception as error:
        _log.info("%s.from_pretrained cannot load %s: %s", type(model), source.describe(), error)
        cached.conversion = None
    cached.key = key
    return cached.conversion


def _record(
    model: Any,
    call: LoaderCall | None,
    source: _core.Source,
    stored: Mapping[str, LazyValue],
    dtype: torch.dtype,
) -> Conversion:
    library = library_of(type(model))
    assert library is not None
    folder = StubFolder(call.files if call else {})
    folder.list_tensors(library, stored, source.metadata())
    if call:
        options = call.options
    elif library == "transformers":
        options = {"config": copy.deepcopy(model.config), "dtype": dtype}
        if model.can_generate():
            options["generation_config"] = model.generation_config
    else:
        model.save_config(folder.path)
        options = {"torch_dtype": dtype}
    # FSDP2 gives a model a generated class, which cannot be built, so the original is used.
    kind = next(each for each in type(model).__mro__ if not each.__module__.startswith("torch."))
    with load_on_placeholders(kind, folder.path, options, source, stored) as loaded:
        conversion = read_conversion(loaded, LoadedTensors(loaded))
    for name, value in conversion.values.items():
        if value.dtype == torch.float32 != dtype:
            conversion.in_float32.add(name)
        if call is None and isinstance(value, Cast) and value.dtype == dtype:
            conversion.values[name] = value.of
    return conversion
