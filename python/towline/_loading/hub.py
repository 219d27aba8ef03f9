"""Finds a checkpoint's folder, and downloads it first if it is on the Hugging Face hub."""

import glob
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._common import arguments
from .._common.errors import NotFoundError
from .libraries import STEMS

# These arguments of the library's loader say how to download.
HUB_OPTIONS = ("revision", "cache_dir", "token", "local_files_only", "force_download")


def find_folder(
    source: arguments.Path, subfolder: str, variant: str, options: Mapping[str, Any]
) -> Path:
    """Returns `source` if it is a folder. Otherwise downloads what `subfolder`'s loader needs."""
    folder = Path(os.fsdecode(arguments.path(source)))
    if folder.is_dir():
        return folder.absolute()
    if not isinstance(source, str) or folder.exists():
        raise NotFoundError(f"{str(folder)!r} is not a folder")
    from huggingface_hub import snapshot_download

    def download(patterns: list[str]) -> Path:
        how = {name: options[name] for name in HUB_OPTIONS if name in options}
        try:
            return Path(snapshot_download(source, allow_patterns=patterns, **how))
        except (OSError, ValueError) as error:
            raise NotFoundError(
                f"{source!r} is not a folder, and the hub does not give it either: {error}"
            ) from error

    inside = f"{glob.escape(subfolder)}/" if subfolder else ""
    suffix = f".{glob.escape(variant)}" if variant else ""
    patterns = [f"{inside}*.json", *(f"{inside}{s}{suffix}.safetensors" for s in STEMS.values())]
    folder = download([*patterns, "*.py"] if options.get("trust_remote_code") else patterns)
    for index in (folder / subfolder).glob(f"*.safetensors.index{suffix}.json"):
        shards = set(json.loads(index.read_bytes())["weight_map"].values())
        folder = download([inside + glob.escape(shard) for shard in shards])
    return folder
