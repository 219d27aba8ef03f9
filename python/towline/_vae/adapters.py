"""Hooks a VAE's decode and encode, and describes each call in terms that fit every VAE."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch.utils._pytree import (
    TreeSpec,
    tree_flatten,
    tree_unflatten,
    treespec_dumps,
    treespec_loads,
)

from .. import _core
from .._common.errors import InvalidArgumentError
from .hook import Hook
from .own_tiles import Method

Side = Literal["decoder", "encoder"]
_UNKNOWN = "?"


class ResultForm:
    """Takes the tensor out of a method's result, such as a `DecoderOutput`, and puts another in."""

    def __init__(self) -> None:
        self._form: TreeSpec | None = None

    def unwrapping(self, method: Method) -> Method:
        """A result with several values is left as it is, and so is not shared."""

        def run(part: torch.Tensor) -> Any:
            result = method(part)
            values, form = tree_flatten(result)
            self._form = form if len(values) == 1 else None
            return values[0] if len(values) == 1 else result

        return run

    def learn(self, gather: Callable[[str], list[str]]) -> None:
        """Tells the form to the ranks that have had no work, and so have seen no result."""
        texts = gather("" if self._form is None else _describe(self._form))
        if all(texts):
            return
        known = next(filter(None, texts))
        if known == _UNKNOWN:
            raise InvalidArgumentError(
                "a rank with no work cannot make this VAE's kind of result (use a smaller group)"
            )
        self._form = treespec_loads(known)

    def wrap(self, tensor: Any) -> Any:
        return tensor if self._form is None else tree_unflatten([tensor], self._form)


def _describe(form: TreeSpec) -> str:
    try:
        return treespec_dumps(form)
    except NotImplementedError:
        return _UNKNOWN


@dataclasses.dataclass
class VaeCall:
    """A decode or an encode that a VAE was asked for. Each of its methods returns a bare tensor."""

    side: Side
    input: torch.Tensor
    others: list[Any]  # These are the call's further arguments.
    request: _core.DecodeRequest
    alone: Method  # This does what the VAE would have done by itself, with or without tiling.
    whole: Method  # This does so without tiling.
    # This does so with the VAE's own tiling. It is None if the engine is to cut the tiles.
    tiled: Method | None = None
    form: ResultForm | None = None


Share = Callable[[VaeCall], Any]


def adapt(vae: Any, side: Side, share: Share) -> list[Hook]:
    """Sends the VAE's decodes, or its encodes, to `share`.

    The hooks lie below `decode` and `encode`, and so below batch slicing and others' hooks.
    """
    verb = side.removesuffix("r")
    if inspect.isfunction(getattr(type(vae), f"_{verb}", None)):
        return _MethodAdapter(vae, side, share).hooks
    model = getattr(vae, side)
    body = functools.partial(_call_model, vae, side, share)
    return [
        Hook(model, "forward", body)
        if isinstance(model, torch.nn.Module)
        else Hook(vae, side, body)
    ]


def _bind(
    function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Any, list[Any], Method]:
    """Returns a call's input, its other arguments, and the same call for any input."""
    if arguments:
        first, *rest = arguments
        return first, [*rest, *options.values()], lambda part: function(part, *rest, **options)
    name = next(iter(options), "")
    first, *others = options.values() or [None]
    return first, others, lambda part: function(**{**options, name: part})


def _call_model(
    vae: object, side: Side, share: Share, model: Any, /, *arguments: Any, **options: Any
) -> Any:
    first, others, call = _bind(model, arguments, options)
    request = _core.DecodeRequest(_tiling_of(vae), False, False)
    if getattr(vae, "use_tiling", False):
        request.tiled_by = type(vae).__name__
    return share(VaeCall(side, first, others, request, call, call))


def _tiling_of(vae: object) -> _core.Tiling:
    """Reads the tile settings of an `AutoencoderKL`. Another VAE may lack any of them."""

    def setting(name: str, kind: type = int) -> Any:
        value = getattr(vae, name, None)
        return value if isinstance(value, int | kind) else None

    size, pixels = setting("tile_latent_min_size"), setting("tile_sample_min_size")
    return _core.tiling_by_overlap(size, setting("tile_overlap_factor", float), pixels)


class _MethodAdapter:
    """Adapts a VAE whose `_decode` or `_encode` does all the work, with its chunks and tiles."""

    def __init__(self, vae: Any, side: Side, share: Share) -> None:
        self._vae, self._side, self._share = vae, side, share
        self._is_inside = False
        name = f"_{side.removesuffix('r')}"
        self._plain = getattr(vae, name)
        self.hooks = [Hook(vae, name, functools.partial(self._call, False))]
        if side == "decoder" and hasattr(vae, "tiled_decode"):
            self.hooks.append(Hook(vae, "tiled_decode", functools.partial(self._call, True)))
        # The engine blends these VAEs' tiles itself, which is faster. A subclass that overrides
        # decoding or tiling is not one of them.
        methods = (getattr(type(vae), each, None) for each in (name, "tiled_decode"))
        owners = {getattr(method, "__qualname__", "").partition(".")[0] for method in methods}
        self._is_kl = side == "decoder" and owners in ({"AutoencoderKL"}, {"AutoencoderKLFlux2"})

    def _call(self, must_tile: bool, method: Any, /, *arguments: Any, **options: Any) -> Any:
        if self._is_inside:
            return method(*arguments, **options)
        first, others, call = _bind(method, arguments, options)
        form = ResultForm()
        alone = form.unwrapping(call)
        is_enabled = bool(getattr(self._vae, "use_tiling", False))
        request = _core.DecodeRequest(_tiling_of(self._vae), is_enabled, must_tile)
        shared = VaeCall(self._side, first, others, request, alone, self._tiling(False, alone))
        shared.form = form
        if self._is_kl:
            plain = _bind(self._plain, arguments, options)[2]
            shared.whole = self._tiling(False, form.unwrapping(plain))
        elif must_tile or hasattr(self._vae, "use_tiling"):
            shared.tiled = self._tiling(True, alone)
        self._is_inside = True
        try:
            return form.wrap(self._share(shared))
        finally:
            self._is_inside = False

    def _tiling(self, is_enabled: bool, method: Method) -> Method:
        def run(part: torch.Tensor) -> Any:
            with _setting(self._vae, "use_tiling", is_enabled):
                return method(part)

        return run


@contextlib.contextmanager
def _setting(holder: object, name: str, value: object) -> Iterator[None]:
    """Gives an attribute another value for a while, if there is such an attribute."""
    earlier = getattr(holder, name, value)
    if earlier != value:
        setattr(holder, name, value)
    try:
        yield
    finally:
        if earlier != value:
            setattr(holder, name, earlier)
