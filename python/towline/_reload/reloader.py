"""Defines `Reloader`, which loads new weights into a model that is serving."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

import torch

from .. import _core
from .._common import arguments
from .._common.closing import Closing
from .._common.errors import InvalidArgumentError
from .._loading.in_place import InPlaceLoad
from .._model.gates import hold
from .._model.guard import guard_of
from .._model.pipelines import DiffusersPipeline, model_in
from .._pool.pool import Weights
from .._storage.modules import Blocks, choose_blocks, reshard
from .._storage.slices import Sharded, Slices, checked_slices

_Named = Mapping[str, torch.Tensor]
LayerTransform = Callable[[str, dict[str, torch.Tensor]], _Named | None]


class Reloader(Closing):
    """Gives `model` new values in place, layer by layer. No forward pass sees two versions.

    The model gets what its own loader would give it, except for the tensors that `skip` names.
    `slices`, `cast`, `fan_out` and `strict` are as in `Pool.pull`. `transform(layer, tensors)` gets
    what the version has for one layer, and returns values for any of that layer's tensors.

    During a reload, a forward pass waits, or raises `IncompleteError` if `wait` is false. With
    `staged`, passes go on while a second copy loads, and then the whole model switches or none of
    it does.

    If the model is called through a diffusers pipeline, pass the pipeline. Its transformer or UNet
    is reloaded, or the named `component`.
    """

    def __init__(
        self,
        model: torch.nn.Module | Sharded | DiffusersPipeline,
        *,
        component: str | None = None,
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
        model, callers = model_in(model, component)
        self._model = model
        self._settings = {
            "fan_out": bool(fan_out),
            "blocks": [] if blocks is None else list(choose_blocks(model, blocks)),
            "transform": transform and functools.partial(_run_transform, transform),
            "transform_key": 1,  # A reloader's transform never changes.
        }
        # While an FSDP2 model runs, its modules hold temporary tensors, so the shards are kept
        # here.
        self._sharded = None
        if isinstance(model, torch.nn.Module) and reshard(model):
            self._sharded = dict[str, torch.Tensor](model.named_parameters(remove_duplicate=False))
        skipped = arguments.names(skip, "`skip`")
        load = InPlaceLoad(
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
        self._guard = load.guard()
        state = _core.ModelState(tensors, {}, {}, True, self._guard)
        self._core = _core.Reloader(state, bool(staged), bool(wait))
        self._load = dataclasses.replace(load, dtypes={k: v.dtype for k, v in tensors.items()})
        self._attachment = contextlib.ExitStack()
        if isinstance(model, torch.nn.Module):
            self._attachment.callback(guard_of(model).release)
            guard_of(model).attach(callers)

    def reload(self, weights: Weights) -> int:
        """Waits for the passes under way, loads `weights` and returns its version.

        A mismatch changes nothing, unless only the transform can show it. After a failure halfway,
        `versions` says what each layer holds, forward raises `IncompleteError`, and a reload of the
        same version resumes.
        """
        if not isinstance(weights, Weights):
            raise InvalidArgumentError(f"expected a version such as pool[name], not {weights!r}")
        with self._load.planned(weights._core) as (state, options, finish):
            for name, value in self._settings.items():
                setattr(options, name, value)
            self._core.reload(weights._core, state, options, self._when_quiet, finish)
        return weights.version

    def _when_quiet(self) -> None:
        if self._sharded:
            reshard(self._model)

    @contextlib.contextmanager
    def hold(self) -> Iterator[int | None]:
        """Keeps the weights at one version until the `with` block ends, and yields that version.

        A call of the model, of its `forward` or `generate`, or of its pipeline holds the weights by
        itself. Anything else needs this: another method, several calls, or a CUDA graph's replay.
        During a hold, no call of the model waits for a reload, on any thread.
        """
        with hold(self._guard):
            yield self.version

    @property
    def version(self) -> int | None:
        """The version that every layer holds, or `None` while the layers differ.

        It is 0 before the model's first reload, and after a `load_state_dict`.
        """
        return self._core.version()

    def versions(self) -> dict[str, int | None]:
        """Returns each layer's version. A layer that is half written has `None`."""
        return dict(self._core.versions())

    def progress(self) -> dict[str, int]:
        """Returns the byte counts of the reload that is under way, or of the last one.

        They are `bytes_expected`, `bytes_loaded`, `bytes_held` and `peak_bytes_held`. The last two
        count memory on the device besides the model's own.
        """
        return self._core.progress()

    def close(self) -> None:
        """Stops gating the model's calls, unless it has another reloader or is half loaded."""
        self._attachment.close()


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
