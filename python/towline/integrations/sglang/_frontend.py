"""Chooses the version for all of an engine's ranks, in the process that takes its requests."""

import dataclasses
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from ..._common.errors import Error, FormatError, InvalidArgumentError, NotFoundError
from ..._pool.pool import Pool, Weights
from ..._transport.awaiting import in_thread
from .._pools import newest_with_files
from ._address import MARKER, Address, is_address, parse

_Reply = tuple[bool, str, int]

# These are removed when the process exits.
_folders: list[tempfile.TemporaryDirectory[str]] = []


def resolve_paths(server_args: Any, previous: Callable[[Any], None]) -> None:
    """Replaces each `towline://` path among the arguments with a folder that stands for it."""
    given = resolving_view(server_args)
    resolved: dict[str, str] = {}
    folders: dict[str, str] = {}
    for field in ("model_path", "speculative_draft_model_path", "tokenizer_path"):
        if not is_address(path := getattr(given, field)):
            continue
        address = parse(path)
        if address.version is None and given.nnodes > 1:
            raise InvalidArgumentError(
                f"each node would choose its own version of {path} (add @VERSION to it)"
            )
        if path not in folders:
            with Pool(address.pool) as pool:
                weights = pool.open(address.name, address.version)
                chosen = dataclasses.replace(address, version=weights.version)
                folders[path] = _write_folder(chosen, _files_for(pool, weights))
        resolved[field] = folders[path]
        if field == "model_path" and given.served_model_name is None:
            resolved["served_model_name"] = address.name
    if resolved:
        declare_resolution(server_args, "towline", **resolved)
    previous(server_args)


async def update_weights(
    original: Callable[..., Awaitable[_Reply]], manager: Any, obj: Any
) -> _Reply:
    """Gives an update's `towline://` path its version, just before the ranks hear of it.

    SGLang has waited for its running requests by now, and a trainer's `keep` could have removed a
    version that was chosen before that.
    """
    if not is_address(obj.model_path):
        return await original(manager, obj)
    try:
        if manager.config_value("pp_size") > 1:
            raise InvalidArgumentError(
                "SGLang's pipeline stages update apart, so a failure could leave them on two "
                "versions (restart the engine instead)"
            )
        asked = parse(obj.model_path)
        version = await in_thread(lambda: _find_version(asked))
    except Error as error:
        return False, f"cannot update from {obj.model_path}: {error}", 0
    obj.model_path = str(dataclasses.replace(asked, version=version))
    obj.weight_version = obj.weight_version or str(version)
    name = manager.served_model_name
    reply = await original(manager, obj)
    # SGLang names the model after the path, but takes a colon in a name for the start of a LoRA's.
    manager.served_model_name = name
    return reply


def _find_version(address: Address) -> int:
    with Pool(address.pool) as pool:
        return pool.open(address.name, address.version).version


def _files_for(pool: Pool, weights: Weights) -> dict[str, bytes]:
    """Returns the files of the version, or else of the newest one before it that has any."""
    if files := weights.files():
        return files
    found = newest_with_files(pool, weights.name, up_to=weights.version)
    if found is None:
        raise NotFoundError(
            f"no version of {weights.name!r} up to {weights.version} has a configuration "
            "(`towline push` the model's folder, or start from that folder and then update)"
        )
    return found[1]


def _write_folder(address: Address, files: dict[str, bytes]) -> str:
    _folders.append(tempfile.TemporaryDirectory(prefix="towline-"))
    # SGLang tells some models by the last part of their path.
    folder = Path(_folders[-1].name, Path(address.name).name.strip(".") or "model").resolve()
    for name, content in (files | {MARKER: str(address).encode()}).items():
        path = (folder / name).resolve()
        if not path.is_relative_to(folder):
            raise FormatError(f"{address} has a file outside its folder: {name!r}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return str(folder)
