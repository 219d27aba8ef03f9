"""Checks plain arguments, so that a wrong one is named before it reaches the extension."""

import array
import operator
import os
from collections.abc import Iterable
from typing import Any, SupportsIndex

import torch

from .. import _core
from .errors import InvalidArgumentError, ResourceError

Path = str | os.PathLike[str]
Device = torch.device | str | int


def whole_number(value: SupportsIndex, what: str, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidArgumentError(f"{what} must be a whole number, not {value!r}") from None
    if not least <= number < 2**63:
        raise InvalidArgumentError(f"{what} must be from {least} to 2**63 - 1, not {number}")
    return number


def optional_number(value: SupportsIndex | None, what: str, least: int = 0) -> int | None:
    return None if value is None else whole_number(value, what, least)


def size(value: int | str, what: str) -> int:
    return _core.parse_bytes(value) if isinstance(value, str) else whole_number(value, what)


def text(value: object, what: str) -> str:
    if not isinstance(value, str):
        raise InvalidArgumentError(f"{what} must be a str, not {value!r}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise InvalidArgumentError(f"{what} must be valid Unicode, not {value!r}") from None
    return value


def names(value: Iterable[str], what: str) -> list[str]:
    """Returns a list of names, given one name or several."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    listed: list[object] = list(value) if several else [value]
    return [text(each, f"a name in {what}") for each in listed]


def seconds(value: float | None) -> float | None:
    if not isinstance(value, int | float | None):
        raise InvalidArgumentError(f"a timeout is a number of seconds, not {value!r}")
    return value


def path(value: Path) -> bytes:
    if not isinstance(value, str | bytes | os.PathLike) or b"\0" in os.fsencode(value):
        raise InvalidArgumentError(f"{value!r} is not a path")
    return os.fsencode(os.path.expanduser(value))


def rows(value: Any, what: str) -> bytes | None:
    """Packs a sequence, tensor or array of indices as 64-bit numbers."""
    if value is None:
        return None
    if isinstance(value, torch.Tensor) and value.dtype == torch.int64 and value.dim() == 1:
        return _core.int64_bytes(value.cpu().contiguous())
    try:
        listed = value.tolist() if hasattr(value, "tolist") else list(value)
        if bool not in map(type, listed[:1]):  # A mask would pass for rows 0 and 1.
            return array.array("q", listed).tobytes()
    except (TypeError, OverflowError):
        pass
    raise InvalidArgumentError(f"{what} must be a flat sequence of row numbers")


def check_module(model: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise InvalidArgumentError(f"expected a torch.nn.Module, not {type(model).__name__}")


def check_instance(value: object, kind: type) -> None:
    if not isinstance(value, kind):
        raise InvalidArgumentError(
            f"expected a towline.{kind.__name__}, not {type(value).__name__}"
        )


def after(value: _core.Event | None) -> _core.Event | None:
    if not isinstance(value, _core.Event | None):
        raise InvalidArgumentError(f"`after` is a towline.Event, not {type(value).__name__}")
    return value


def adjacent(value: Iterable[Iterable[str]]) -> list[list[str]]:
    lists = list(value) if isinstance(value, Iterable) else [value]
    if any(isinstance(names, str) or not isinstance(names, Iterable) for names in lists):
        raise InvalidArgumentError(f'`adjacent` is like [("q.weight", "k.weight")], not {value!r}')
    return [[text(name, "a name in `adjacent`") for name in names] for names in lists]


def device(value: Device) -> torch.device:
    """Returns the CPU, or a GPU with an explicit index."""
    try:
        chosen = torch.device("cuda", value) if type(value) is int else torch.device(value)
    except (RuntimeError, TypeError):
        raise InvalidArgumentError(f"{value!r} is not a device") from None
    if chosen.type == "cpu":
        return chosen
    if chosen.type != "cuda":
        raise InvalidArgumentError(f"the device must be the CPU or CUDA's, not {chosen}")
    if not torch.cuda.is_available():
        raise ResourceError(f"cannot use {chosen}: PyTorch finds no GPU")
    # This is called even if there is an index, because it initialises PyTorch's CUDA state.
    current = torch.cuda.current_device()
    return torch.device("cuda", current if chosen.index is None else chosen.index)


def location(where: Device | None, pinned: bool = False, shared: bool = False) -> _core.Location:
    chosen = device("cpu" if where is None else where)
    if chosen.type != "cpu" and (pinned or shared):
        raise InvalidArgumentError(f"only host memory can be pinned or shared, not {chosen}'s")
    return _core.Location(device("cuda") if pinned else chosen, bool(pinned), bool(shared))


def location_if_given(
    where: Device | None, pinned: bool = False, shared: bool = False
) -> _core.Location | None:
    return location(where, pinned, shared) if where is not None or pinned or shared else None
