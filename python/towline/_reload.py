"""New weights for a model that is serving."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from . import _arguments, _core
from ._errors import InvalidArgumentError
from ._in_place import InPlace
from ._loading.conversions import ModelMustPause
from ._model import Blocks, choose_blocks, is_callable, reshard
from ._pool import Weights
from ._slices import Sharded, Slices, checked_slices
from ._transport import Closing

_Named = Mapping[str, torch.Tensor]
LayerTransform = Callable[[str, dict[str, torch.Tensor]], _Named | None]


class Reloader(Closing):
    """Gives `model` new values in place, layer by layer. No forward pass sees two versions.

    The model gets what its own loader would give it, but for the tensors that `skip` names.
    `slices`, `cast`, `fan_out` and `strict` are as in `Pool.pull`. `transform(layer, tensors)` gets
    what the version has for one layer, and returns values for any of that layer's tensors.

    During a reload, forward waits; or without `wait`, raises `IncompleteError`. With `staged` it
    goes on while a second copy loads, and then all of the model switches, or none. If the model is
    called through `torch.compile(model)`, pass that.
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
        strict: bool = True,
    ) -> None:
        if not (transform is None or callable(transform)):
            raise InvalidArgumentError(f"`transform` must be a function, not {transform!r}")
        self._gated = _entrances(model) if isinstance(model, torch.nn.Module) else []
        self._model = model = getattr(model, "_orig_mod", model)  # What `torch.compile` wraps.
        self._settings = {
            "fan_out": bool(fan_out),
            "blocks": [] if blocks is None else list(choose_blocks(model, blocks)),
            "transform": transform and functools.partial(_run_transform, transform),
        }
        # While an FSDP2 model runs, its modules hold other tensors than those that last.
        self._sharded = None
        if isinstance(model, torch.nn.Module) and reshard(model):
            self._sharded = dict[str, torch.Tensor](model.named_parameters(remove_duplicate=False))
        skipped = _arguments.names(skip, "`skip`")
        load = InPlace(
            model,
            slices,
            cast=bool(cast),
            strict=bool(strict),
            skip=skipped,
            has_transform=transform is not None,
            parameters=self._sharded,
        )
        tensors = load.tensors({})
        checked_slices(slices, tensors)
        self._core = _core.Reloader(
            _core.ModelState(tensors, {}, {}, True), bool(staged), bool(wait)
        )
        self._load = dataclasses.replace(load, dtypes={k: v.dtype for k, v in tensors.items()})
        self._gate()

    def _gate(self) -> None:
        for module in self._gated:
            _Gate.install(module, self._core)

    def reload(self, weights: Weights) -> int:
        """Waits for the passes under way, loads `weights` and returns its version.

        A mismatch changes nothing, unless only the transform can show it. After a failure halfway,
        `versions` says what each layer holds, forward raises `IncompleteError`, and a reload of the
        same version resumes.
        """
        if not isinstance(weights, Weights):
            raise InvalidArgumentError(f"expected a version such as pool[name], not {weights!r}")
        self._gate()  # `compile` may have taken its place.
        plans = []

        def plan() -> None:
            self._when_quiet()
            plans.append(self._load.plan(weights._core))

        with contextlib.suppress(ModelMustPause):
            plans.append(self._load.plan(weights._core, is_running=True))
        if not plans:
            self._core.between_passes(plan)
        [(state, options, record)] = plans
        for name, value in self._settings.items():
            setattr(options, name, value)
        finish = record.prepare_effects() if record else None
        self._core.reload(weights._core, state, options, self._when_quiet, finish)
        return weights.version

    def _when_quiet(self) -> None:
        if self._sharded:
            reshard(self._model)

    @contextlib.contextmanager
    def hold(self) -> Iterator[int | None]:
        """Keeps the weights at the version that it gives.

        A call of the model holds them by itself. Anything else needs this: `generate`, which makes
        many calls, another method, or the replay of a graph.
        """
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
        while self._gated:
            _Gate.remove(self._gated.pop(), self._core)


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


def _entrances(model: torch.nn.Module) -> list[torch.nn.Module]:
    """The model, and the outermost modules in it that can be called."""
    found, containers = [model], [model]
    while containers:
        for child in containers.pop().children():
            (found if is_callable(child) else containers).append(child)
    return found


class _Gate:
    """Makes each call of a module a pass, hooks and all.

    It goes where `Module.compile` puts its own wrapper, which copies and pickles leave out. Hooks
    of its own would miss the end of a pass that Ctrl-C stops.
    """

    def __init__(self, module: Any, core: _core.Reloader) -> None:
        current = module._compiled_call_impl
        self._compiled: Any = current._compiled if isinstance(current, _Gate) else current
        self._call = self._compiled or module._call_impl
        self._core = core

    @classmethod
    def install(cls, module: Any, core: _core.Reloader) -> None:
        """In place of any earlier reloader's."""
        module._compiled_call_impl = cls(module, core)

    @classmethod
    def remove(cls, module: Any, core: _core.Reloader) -> None:
        current = module._compiled_call_impl
        if isinstance(current, cls) and current._core is core:
            module._compiled_call_impl = current._compiled

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        # A graph that is being captured runs nothing.
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return self._call(*arguments, **keywords)
        self._core.enter()
        try:
            return self._call(*arguments, **keywords)
        finally:
            self._core.leave()
