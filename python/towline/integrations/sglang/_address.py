"""Reads and writes the `towline://` paths that name a version in a pool."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..._common.errors import InvalidArgumentError
from .._pools import default_address

_PATH = re.compile(r"towline://([^/]*)/([^?]+?)(?:@([0-9]+))?(\?strict=false)?")

# A folder that stands for a version has the version's path in this file.
MARKER = "towline.url"


@dataclass(frozen=True)
class Address:
    """A name in a pool, and one of its versions or `None` for the newest."""

    host: str
    name: str
    version: int | None
    strict: bool

    @property
    def pool(self) -> str:
        return self.host or default_address()

    def __str__(self) -> str:
        version = "" if self.version is None else f"@{self.version}"
        return f"towline://{self.host}/{self.name}{version}{'' if self.strict else '?strict=false'}"


def is_address(path: object) -> bool:
    return isinstance(path, str) and path.startswith("towline://")


def parse(path: str) -> Address:
    found = _PATH.fullmatch(path)
    if found is None:
        raise InvalidArgumentError(
            f"expected towline://[HOST:PORT]/NAME[@VERSION][?strict=false], not {path!r}"
        )
    host, name, version, lenient = found.groups()
    return Address(host, name, None if version is None else int(version), lenient is None)


def address_behind(path: str) -> str | None:
    """Returns a `towline://` path itself, or the one that a folder stands for."""
    if is_address(path):
        return path
    marker = os.path.join(path, MARKER)
    return Path(marker).read_text() if os.path.isfile(marker) else None
