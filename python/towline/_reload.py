"""New weights for a model that is serving."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from . import _arguments, _core
from ._errors import InvalidArgumentError
from ._model import Blocks, choose_blocks, is_callable, state_to_load
from ._pool import Weights
from ._slices import Sharded, Slices
from ._transport import Closing

_Named = Mapping[str, torch.Tensor]
LayerTransform = Callable[[str, dict[str, torch.Tensor]], _Named | None]


class Reloader(Closing):
    """Gives `model` new values in place, layer by layer. No forward pass sees two versions.

    Parameters and persistent buffers are loaded, but for those that `skip` names. `slices`, `cast`
    and `fan_out` are as in `Pool.pull`. `transform(layer, tensors)` gets what the version has for
    one layer, and returns values for any of that layer's tensors.

    During a reload, forward waits; or without `wait`, raises `IncompleteError`. With `staged` it
    goes on while a second copy loads, and then all of the model switches, or none.
    """

    def __init__(
        self,
        model: torch.nn.Module | Sharded,
        *,
        slices: Slices | None = None,
        cast: bool = False,
        skip: Iterable[str] = (),
        transform: LayerTransform | None = None,
        blocks: Blocks | None = None,
        staged: bool = False,
        wait: bool = True,
        fan_out: bool = False,
    ) -> None:
        if not (transform is None or callable(transform)):
            raise InvalidArgumentError(f"`transform` must be a function, not {transform!r}")
        self._model = model
        self._slices = slices
        self._settings = {
            "cast": bool(cast),
            "fan_out": bool(fan_out),
            "skip": _arguments.names(skip, "`skip`"),
            "blocks": [] if blocks is None else list(choose_blocks(model, blocks)),
            "transform": transform and functools.partial(_run_transform, transform),
        }
        self._core = _core.Reloader(state_to_load(model, slices)[0], bool(staged), bool(wait))
        self._gated = contextlib.ExitStack()
        if isinstance(model, torch.nn.Module):
            for module in filter(is_callable, (model, *model.children())):
                self._gated.enter_context(_gating(module, self._core))

    def reload(self, weights: Weights) -> int:
        """Waits for the passes under way, loads `weights` and returns its version.

        A mismatch changes nothing. After any other failure `versions` says what each layer holds,
        forward raises `IncompleteError`, and a reload of the same version resumes.
        """
        if not isinstance(weights, Weights):
            raise InvalidArgumentError(f"expected a version such as pool[name], not {weights!r}")
        state, options = state_to_load(self._model, self._slices)
        for name, value in self._settings.items():
            setattr(options, name, value)
        self._core.reload(weights._core, state, options)
        return weights.version

    @contextlib.contextmanager
    def hold(self) -> Iterator[int | None]:
        """Keeps the weights at the version that it gives, as for all the passes of `generate`."""
        self._core.enter()
        try:
            yield self.version
        finally:
            self._core.leave()

    @property
    def version(self) -> int | None:
        """That of every layer: 0 before the first reload, and `None` while they differ."""
        return self._core.version()

    def versions(self) -> dict[str, int | None]:
        """The same by layer. One that is half written has `None`."""
        return dict(self._core.versions())

    def progress(self) -> dict[str, int]:
        """Of the reload under way, or the last: `bytes_expected` and `bytes_loaded`; and
        `bytes_held` on the device beside the model's own, with its `peak_bytes_held`."""
        return self._core.progress()

    def close(self) -> None:
        """Stops gating the model's forward."""
        self._gated.close()


def _run_transform(
    transform: LayerTransform, layer: str, arrived: list[tuple[str, torch.Tensor]]
) -> list[tuple[str, torch.Tensor]]:
    made = transform(layer, dict(arrived))
    if made is None:
        return []
    if not isinstance(made, Mapping) or not all(
        isinstance(name, str) and isinstance(value, torch.Tensor) for name, value in made.items()
    ):
        raise InvalidArgumentError(f"the transform must return named tensors for {layer!r}")
    return list(made.items())


@contextlib.contextmanager
def _gating(module: torch.nn.Module, core: _core.Reloader) -> Iterator[None]:
    """Makes each call of the module a pass. Hooks would miss the end of one that Ctrl-C stops."""
    replaced = vars(module).get("forward")

    @functools.wraps(type(module).forward)
    def forward(self: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        inner = replaced or types.MethodType(type(self).forward, self)
        # A copy of the model is not ours, and a graph that is being captured runs nothing.
        if self is not module or (
            torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        ):
            return inner(*arguments, **keywords)
        core.enter()
        try:
            return inner(*arguments, **keywords)
        finally:
            core.leave()

    gated = vars(module)["forward"] = types.MethodType(forward, module)
    yield
    if vars(module).get("forward") is gated:
        del vars(module)["forward"]
        if replaced is not None:
            vars(module)["forward"] = replaced
