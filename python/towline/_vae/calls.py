"""Holds one call of a PyTorch function, as the rules for split tensors see it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .parts import Bands, Part, Split


class NeedsWhole(Exception):
    """A rule raises this if the call cannot be made on parts. Every rank raises it alike."""


def leaves(values: Iterable[object]) -> Iterator[Any]:
    for value in values:
        if type(value) in (list, tuple):
            yield from leaves(value)  # type: ignore[arg-type]
        else:
            yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
        changed = [map_leaves(change, each) for each in value]
        return getattr(type(value), "_make", type(value))(changed)
    return change(value)


def as_part(value: Part | torch.Tensor) -> Part:
    return value if isinstance(value, Part) else Part(value, None)


class Call:
    """A call whose arguments have a `Part` for each tensor that was computed from the input."""

    def __init__(
        self,
        bands: Bands,
        name: str,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        options: Mapping[str, Any],
    ) -> None:
        self.bands, self.name, self.function = bands, name, function
        self.arguments, self.options = arguments, options
        given = leaves([*arguments, *options.values()])
        self.operands = [as_part(each) for each in given if isinstance(each, Part | torch.Tensor)]

    @property
    def target(self) -> Part | None:
        """The operand that the call writes to, if there is one."""
        name, out = self.name, self.options.get("out")
        if out is not None:
            return as_part(next(leaves([out])))
        is_operator = name.startswith("__i") and name not in ("__invert__", "__int__", "__iter__")
        is_method = name.endswith("_") and not name.endswith("__")
        writes = is_operator or is_method or name == "__setitem__" or self.options.get("inplace")
        return self.operands[0] if writes else None

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        given = self.arguments
        return given[position] if position < len(given) else self.options.get(name, default)

    def weight(self, position: int, name: str) -> Any:
        """Returns an argument that must be whole, or `None`."""
        given = self.argument(position, name)
        return self.bands.whole(given) if isinstance(given, Part) else given

    def input(self) -> tuple[Part, Split]:
        """Returns the first operand and its split. No other operand may be split."""
        first, *others = self.operands
        if first.split is None or any(other.split is not None for other in others):
            raise NeedsWhole("with a weight that is computed from the input")
        return first, first.split

    def run(self, tensor_for: Callable[[Part], torch.Tensor] = lambda part: part.local) -> Any:
        """Makes the call with the tensor that `tensor_for` gives for each operand."""

        def change(value: object) -> object:
            return tensor_for(as_part(value)) if isinstance(value, Part | torch.Tensor) else value

        options = {name: map_leaves(change, value) for name, value in self.options.items()}
        return self.function(*map_leaves(change, self.arguments), **options)

    def run_on(self, first: torch.Tensor) -> Any:
        """Makes the call with another tensor for the first operand."""
        return self.run(lambda part: first if part is self.operands[0] else part.local)

    def run_aligned(self) -> tuple[Any, Split]:
        """Makes the call on the same elements of each operand, and returns how those are split."""
        target = self.target
        splits = (each.split for each in self.operands) if target is None else [target.split]
        split = next(filter(None, splits), None)
        if split is None:
            raise NeedsWhole("on a tensor that every rank has whole")
        return self.run(lambda part: self.bands.align(part, split)), split


# A rule returns the call's result, with a `Part` for each tensor that it has computed.
Rule = Callable[[Call], Any]


def with_split(result: Any, split: Split | None) -> Any:
    return map_leaves(lambda x: Part(x, split) if isinstance(x, torch.Tensor) else x, result)
