"""Deals out the tiles that a VAE cuts itself, with no knowledge of how it cuts or blends them.

The VAE's method runs three times, with a stand-in for its decoder. The first run only lists the
decoder's calls, and the tile that each is for. In the second, each rank makes the calls for its own
tiles. In the third, the first rank answers each call with the result that was made for it, and so
the VAE blends them as it would alone. An encoder's tiles are dealt out in the same way.
"""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from .. import _core
from .._common.errors import InvalidArgumentError
from .._transport.group import Group
from .calls import leaves
from .rules import INSPECTIONS, name_of

Method = Callable[[torch.Tensor], Any]


class TileCall(NamedTuple):
    tile: str
    elements: int


class _Absent(torch.Tensor):
    """Stands for a result that is not computed here, as does whatever is made from it."""

    @classmethod
    def like(cls, tensor: torch.Tensor) -> "_Absent":
        return tensor.new_zeros([1] * tensor.dim()).as_subclass(cls)

    def __iter__(self) -> Iterator["_Absent"]:
        """Unpacks into two, since some decoders return an image and a cache."""
        return iter((self, self))

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if name_of(func) in INSPECTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        given = leaves([*args, *(kwargs or {}).values()])
        return next(each for each in given if isinstance(each, cls))


class _StandIn:
    """Takes a model's calls, and leaves its attributes to it."""

    def __init__(self, model: Any, answer: Callable[..., Any]) -> None:
        vars(self).update(_model=model, forward=answer)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.forward(*arguments, **options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _WatchingCuts(TorchFunctionMode):
    """Notes the rows and columns of the last tile that was cut out by indexing."""

    def __init__(self) -> None:
        self.tile = ""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **kwargs or {})
        is_cut = name_of(func) == "__getitem__" and not isinstance(result, _Absent)
        if is_cut and isinstance(args[1], tuple) and result.shape[-2:] != args[0].shape[-2:]:
            self.tile = repr(args[1][-2:])
        return result


class OwnTiles:
    """Runs one of a VAE's methods, which calls the model that is the VAE's attribute `name`."""

    def __init__(self, vae: Any, name: str) -> None:
        self._vae, self._name = vae, name

    def rehearse(self, method: Method, whole: torch.Tensor) -> list[TileCall]:
        """Runs the method without its model, and returns the calls that it would have made."""
        calls = []
        cuts = _WatchingCuts()

        def note(*arguments: Any, **options: Any) -> _Absent:
            given = _first_tensor(arguments, options)
            calls.append(TileCall(cuts.tile, given.numel()))
            return _Absent.like(given)

        with self._standing_in(note), cuts, _keeping_random_state(whole):
            method(whole)
        return calls

    def share(
        self, workers: Group, method: Method, whole: torch.Tensor, calls: Sequence[TileCall]
    ) -> torch.Tensor | None:
        """Returns the method's result on the first of the workers."""
        costs: collections.Counter[str] = collections.Counter()
        for call in calls:
            costs[call.tile] += call.elements
        ranks = _core.assign_by_cost(list(costs.values()), workers.size)
        owners = dict(zip(costs, ranks, strict=True))
        mine = {index for index, call in enumerate(calls) if owners[call.tile] == workers.rank}
        made, template = self._make(method, whole, mine)
        gathered: Any = workers.gather(made)
        if gathered is None:
            return None
        images = {name: each[name] for each in gathered for name in each}
        del made, gathered
        numbers = itertools.count()

        def replay(*_arguments: Any, **_options: Any) -> Any:
            return _with_image(template, images.pop(str(next(numbers))))

        with self._standing_in(replay):
            result: torch.Tensor = method(whole)
        if isinstance(result, _Absent):
            raise InvalidArgumentError(
                f"the VAE blends more than its {self._name}'s first result (use mode 'exact')"
            )
        return result

    def _make(
        self, method: Method, whole: torch.Tensor, mine: set[int]
    ) -> tuple[dict[str, torch.Tensor], Any]:
        """Returns the first tensor of each of this rank's calls, and the form of one's result."""
        model, numbers = getattr(self._vae, self._name), itertools.count()
        made: dict[str, torch.Tensor] = {}
        template: Any = None

        def make(*arguments: Any, **options: Any) -> Any:
            nonlocal template
            if (index := next(numbers)) not in mine:
                return _Absent.like(_first_tensor(arguments, options))
            given = tree_flatten((arguments, options))[0]
            if any(isinstance(each, _Absent) for each in given):
                raise InvalidArgumentError(
                    "one of the VAE's tiles depends on another's result (use mode 'exact')"
                )
            result = model(*arguments, **options)
            image = _first_tensor([result], {})
            # A decoder may write its next result over this one, as a CUDA graph does.
            made[str(index)] = image.clone(memory_format=torch.contiguous_format)
            template = tree_map_only(torch.Tensor, _Absent.like, result)
            return _with_image(result, _Absent.like(image))

        with self._standing_in(make):
            method(whole)
        return made, template

    @contextlib.contextmanager
    def _standing_in(self, answer: Callable[..., Any]) -> Iterator[None]:
        # An instance's own attribute hides a submodule, and leaves the module tree as it is.
        slots = vars(self._vae)
        hidden = {key: slots[key] for key in [self._name] if key in slots}
        slots[self._name] = _StandIn(getattr(self._vae, self._name), answer)
        try:
            yield
        finally:
            del slots[self._name]
            slots.update(hidden)


def _first_tensor(arguments: Sequence[Any], options: Mapping[str, Any]) -> torch.Tensor:
    given = tree_flatten((arguments, options))[0]
    return next(each for each in given if isinstance(each, torch.Tensor))


def _with_image(result: Any, image: torch.Tensor) -> Any:
    """Returns a model's result with another tensor for its first."""
    values, form = tree_flatten(result)
    values[next(i for i, each in enumerate(values) if isinstance(each, torch.Tensor))] = image
    return tree_unflatten(values, form)


def _keeping_random_state(tensor: torch.Tensor) -> contextlib.AbstractContextManager[object]:
    return torch.random.fork_rng([tensor.device] if tensor.is_cuda else [])
