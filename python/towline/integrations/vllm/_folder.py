"""Makes a model's folder for vLLM from a pool, with everything but the weights."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from vllm import envs

from ..._common.errors import NotFoundError
from ..._pool.pool import Pool, Weights
from .._pools import default_address, newest_with_files
from ._names import Stored

_ORIGIN = "towline.json"


def model_folder(name: str, pool: str | None = None, **settings: Any) -> str:
    """Returns a folder in vLLM's cache that holds the configuration and tokenizer of `name`.

    They are those of the newest version that has any. The loader reads the weights for this folder
    from the same pool and name, unless it is given others.
    """
    address = pool or default_address()
    with Pool(address, **settings) as client:
        found = newest_with_files(client, name)
        if found is None:
            raise NotFoundError(
                f"the pool has no version of {name!r} with a configuration "
                "(`towline push` its folder)"
            )
        files = found[1] | {"model.safetensors": _header_of(found[0])}
    files[_ORIGIN] = json.dumps({"pool": address, "name": name}).encode()
    digest = hashlib.sha256()
    for path, content in sorted(files.items()):
        digest.update(f"{path} {len(content)} ".encode() + content)
    folder = Path(envs.VLLM_CACHE_ROOT, "towline", digest.hexdigest()[:32])
    if not folder.is_dir():
        _write_whole(folder, files)
    return str(folder)


def origin_of(model: str) -> dict[str, str]:
    """Returns the `pool` and `name` of a folder from `model_folder`, and nothing for any other."""
    path = Path(model, _ORIGIN)
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _header_of(weights: Weights) -> bytes:
    """Returns a safetensors header, from which vLLM learns of dtypes and of an untied head."""
    from safetensors.torch import _TYPES

    dtypes = {dtype: name for name, dtype in _TYPES.items()}
    entries, end = {}, 0
    for name, (dtype, shape) in weights.specs().items():
        start, end = end, end + Stored(name, dtype, shape).nbytes
        entries[name] = {"dtype": dtypes.get(dtype), "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header


def _write_whole(folder: Path, files: dict[str, bytes]) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(tempfile.mkdtemp(dir=folder.parent))
    try:
        for name, content in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            (partial / name).write_bytes(content)
        partial.rename(folder)
    except OSError:
        if not folder.is_dir():  # Another process may have written the same folder meanwhile.
            raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
