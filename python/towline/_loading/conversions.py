"""What a model's library makes of a source's tensors. It is recorded once for each layout."""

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
    """What a library makes of one layout of a source, under the model's names."""

    values: dict[str, LazyValue] = field(default_factory=dict)
    # The tensors that it keeps in float32, whatever dtype is asked for.
    in_float32: set[str] = field(default_factory=set)
    # What it gives the tensors that it does not expect from the source.
    defaults: dict[str, torch.Tensor] = field(default_factory=dict)
    # The buffers that no checkpoint holds.
    unsaved: dict[str, torch.Tensor] = field(default_factory=dict)
    # The model's tensors that it found nothing for.
    missing: set[str] = field(default_factory=set)
    # The source's tensors that it neither takes nor knows to ignore.
    unexpected: list[str] = field(default_factory=list)
    # The path of a module that keeps values of the source where no later load would replace them.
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
    # None also where the library could not load that layout.
    conversion: Conversion | None = None


_cache: "weakref.WeakKeyDictionary[Module, _CachedConversion]" = weakref.WeakKeyDictionary()


def read_conversion(loaded: LibraryLoad, tensors: LoadedTensors) -> Conversion:
    """The tensors that the library found missing are left out."""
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
    """None unless `towline.from_pretrained` made the model."""
    return _cache[model].call if model in _cache else None


def convert(
    model: Module,
    source: _core.Source,
    stored: Mapping[str, LazyValue],
    dtype: torch.dtype,
    is_running: bool,
) -> Conversion | None:
    """What `from_pretrained` would give `model`, or None if it cannot build or load its like.

    For a model that the program built, the library loads in `dtype`. The casts to that are left
    out again, since it is for the caller to allow them.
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
        raise  # These say nothing of what the library can load.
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
    # FSDP2 gives a model a class of its own, which cannot be built.
    kind = next(each for each in type(model).__mro__ if not each.__module__.startswith("torch."))
    with load_on_placeholders(kind, folder.path, options, source, stored) as loaded:
        conversion = read_conversion(loaded, LoadedTensors(loaded))
    for name, value in conversion.values.items():
        if value.dtype == torch.float32 != dtype:
            conversion.in_float32.add(name)
        if call is None and isinstance(value, Cast) and value.dtype == dtype:
            conversion.values[name] = value.of
    return conversion
