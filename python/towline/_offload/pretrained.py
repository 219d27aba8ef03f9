"""Builds a transformers or diffusers model with its own loader, and then streams its weights."""

import inspect
import os
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from .. import _core
from .._common import arguments
from .._common.errors import InvalidArgumentError, NotFoundError
from .._loading.conversions import LoaderCall, read_conversion, remember
from .._loading.hub import HUB_OPTIONS, find_folder
from .._loading.libraries import StubFolder, library_of, load_on_placeholders
from .._loading.lowering import stored_values
from .._loading.on_meta import LoadedTensors
from .._loading.record import LoadRecord, LoadRules
from .._pool.pool import Weights
from .._storage.modules import find_blocks, leaving_meta, saved_tensors
from .._storage.wrappers import unwrap
from .offload import offload
from .streamer import FreshCheckpoint

# `from_pretrained` decides these arguments of `offload` itself, and passes the others on.
_NOT_PASSED_ON = {"model", "source", "device", "strict", "component"}
_STREAMING = inspect.signature(offload).parameters.keys() - _NOT_PASSED_ON
_REFUSED = {
    "device_map": "Towline places the model (pass `device` and `budget`)",
    "output_loading_info": "the library logs what it would report",
    "state_dict": "the source has the weights",
    "cast": "`dtype` decides the dtypes",
}


def from_pretrained(
    kind: Any,
    source: Weights | arguments.Path,
    *,
    stream: bool = True,
    device: arguments.Device | None = None,
    strict: bool = True,
    **options: Any,
) -> Any:
    """Returns what `kind.from_pretrained` would, with the model's blocks streamed from `source`.

    `kind` is a model class of transformers or diffusers, or one of their `Auto` classes. `source`
    is a version in a pool, a folder or a hub id. `device`, `strict` and any `options` that
    `offload` takes go to `offload`, and the other options go to the library. The process never
    holds the whole model, unless `stream` is false. `streamer_of(model)` returns its streamer.

    If `kind` is a tokenizer, processor or configuration class, this loads one from a version.
    """
    library = library_of(kind) if isinstance(kind, type) else None
    is_model = library and (
        issubclass(kind, torch.nn.Module) or any("AutoModel" in c.__name__ for c in kind.__mro__)
    )
    if library == "transformers" and not is_model:
        return _load_non_model(kind, source, options)
    if not is_model or library is None:
        given = repr(kind) if isinstance(kind, type | str) else f"a {type(kind).__name__}"
        raise InvalidArgumentError(
            f"expected a model's class from transformers or diffusers, not {given} (for a "
            "pipeline, load its largest models this way and pass them to it)"
        )
    for name, reason in _REFUSED.items():
        if options.pop(name, None) not in (None, False):
            raise InvalidArgumentError(f"`{name}` cannot be used here: {reason}")
    if isinstance(source, Weights) and options.get("revision"):
        raise InvalidArgumentError("a pool has no `revision`: pass pool.open(name, version)")
    streaming = {name: options.pop(name) for name in _STREAMING & options.keys()}
    if streaming and not stream:
        raise InvalidArgumentError(f"`{min(streaming)}` is for streaming, and `stream` is false")
    where = None if device is None else arguments.device(device)

    with torch.inference_mode(False):  # The model may outlive the caller's inference mode.
        model, stored = _load_on_meta(kind, library, source, options, where)
    if stream and (streaming or find_blocks(model)):
        origin = FreshCheckpoint(stored, source if isinstance(source, Weights) else None)
        offload(model, origin, device=where, cast=True, strict=strict, **streaming)
        return model
    record = LoadRecord(model, stored, LoadRules(cast=True, strict=bool(strict), is_fresh=True))
    tensors = {k: v for k, v in unwrap(saved_tensors(model)).items() if k not in record.kept}
    with leaving_meta(model):
        whole = record.lower(tensors).source(stored)
        _core.read_into(whole, list(tensors.items()), arguments.location(where))
    for tensor in (*model.parameters(), *model.buffers()) if where else ():
        if tensor.device != where:
            tensor.data = tensor.data.to(where)
    return model


def _load_non_model(kind: Any, source: Weights | arguments.Path, options: Any) -> Any:
    if not isinstance(source, Weights):
        return kind.from_pretrained(source, **options)
    files = source.files()
    if not files:
        raise NotFoundError(f"{source._core.describe()} has no files, only tensors")
    folder = StubFolder(files)
    loaded = kind.from_pretrained(str(folder.path), **options)
    # A tokenizer copies its files when it is saved, so the folder lasts as long as it does.
    weakref.finalize(loaded, lambda _kept: None, folder)
    return loaded


def _load_on_meta(
    kind: Any,
    library: str,
    source: Weights | arguments.Path,
    options: Mapping[str, Any],
    device: torch.device | None,
) -> tuple[torch.nn.Module, _core.Source]:
    """Returns the model with its weights on `meta`, and the source that they will come from."""
    placing = {name: options[name] for name in ("subfolder", "variant") if options.get(name)}
    own = {k: v for k, v in options.items() if k not in ("subfolder", "variant", *HUB_OPTIONS)}
    stored: _core.Source
    if isinstance(source, Weights):
        if placing:
            raise InvalidArgumentError(f"a version is one model, and has no `{min(placing)}`")
        stored = source._core
    else:
        subfolder, variant = (os.fspath(placing.get(k, "")) for k in ("subfolder", "variant"))
        folder = find_folder(source, subfolder, variant, options)
        stored = _core.Source.open(os.fsencode(folder / subfolder), variant)
    files = stored.files()
    if library == "transformers" and isinstance(own.get("config"), str | os.PathLike):
        from transformers import AutoConfig

        how = {name: options[name] for name in ("trust_remote_code",) if name in options}
        own["config"] = AutoConfig.from_pretrained(own["config"], **how)
    if "config.json" not in files and hasattr(own.get("config"), "to_json_string"):
        files["config.json"] = own["config"].to_json_string().encode()
    if "config.json" not in files:
        hint = "it is an adapter: load its base model, and then the adapter with PEFT"
        if "adapter_config.json" not in files:
            hint = "pass `config=`, push the model's folder, or build the model and call `offload`"
        raise NotFoundError(f"{stored.describe()} has no config.json ({hint})")

    configs = {name: contents for name, contents in files.items() if name.endswith("config.json")}
    values = stored_values(stored)
    if isinstance(source, Weights):
        stub = StubFolder(configs)
        stub.list_tensors(library, values, stored.metadata())
        folder = stub.path
    with load_on_placeholders(kind, Path(folder), own | placing, stored, values) as loaded:
        # The library has initialised the missing tensors, as it does for a new head.
        loaded.missing.clear()
        conversion = read_conversion(loaded, tensors := LoadedTensors(loaded))
        tensors.put_on_meta(stored, device)
    remember(loaded.model, LoaderCall(configs, own), stored, conversion)
    _set_origin(loaded.model, "" if isinstance(source, Weights) else os.fspath(source))
    return loaded.model, stored


def _set_origin(model: Any, name: str) -> None:
    """Sets the model's name. The library used its folder's path, which may be temporary.

    A name in a pool is left out, since PEFT and others would look for it on the hub.
    """
    if hasattr(model, "register_to_config"):
        model.register_to_config(_name_or_path=name)
    else:
        model.name_or_path = model.config.name_or_path = name
