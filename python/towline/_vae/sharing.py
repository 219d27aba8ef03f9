"""Runs each decode or encode in the mode that the engine has planned for it."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn, cast

import torch

from .. import _core
from .._common.errors import InvalidArgumentError, MismatchError, TimeoutError
from .._model.gates import as_one_request
from .._transport.group import Group, failing_on_every_rank
from .adapters import Side, VaeCall
from .exact import BandRun, Unsplittable
from .own_tiles import OwnTiles, TileCall
from .weights import WeightChecksum

Mode = Literal["auto", "exact", "tile", "patch"]
Choice = Literal["exact", "tile", "patch", "local"]

_log = logging.getLogger("towline")


class SharingSettings(NamedTuple):
    group: Group
    mode: Mode
    size: int | None
    root: int | None
    halo: int | None


class _RefusingBackward(torch.autograd.Function):
    """Ties an image to a weight, so that backward raises and does not silently skip the weights."""

    @staticmethod
    def forward(_context: Any, _weight: torch.Tensor, image: list[torch.Tensor]) -> torch.Tensor:
        # The image comes in a list, because a tensor argument could not be changed in place
        # afterwards.
        return image[0].detach()

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> NoReturn:
        raise InvalidArgumentError(
            "a shared decode records no gradients for the decoder's weights (undo() it to train "
            "them, or else freeze them)"
        )


class SharedSide:
    """Shares the calls of a VAE's decoder, or of its encoder. It must be made before the hooks."""

    def __init__(self, vae: Any, side: Side, settings: SharingSettings) -> None:
        self._vae, self._side, self._settings = vae, side, settings
        self._group = settings.group
        self._weights = WeightChecksum(vae, side)
        self._own_tiles = OwnTiles(vae, side)
        self._logged: set[str] = set()
        self.chosen: Choice | None = None
        self.reason = ""
        self._is_alone = False

    def encode_if_alike(
        self, encode: Callable[..., Any], /, *arguments: Any, **options: Any
    ) -> Any:
        """Wraps `vae.encode`. For inputs of different shapes, it could make different calls."""
        given = next(iter([*arguments, *options.values()]), None)
        shape = str(given.shape) if isinstance(given, torch.Tensor) else ""
        try:
            # A decode begins with a round too, so a rank that is in one finds the mismatch at once.
            with self._group.round():
                shapes = set(self._gather_texts(shape))
        except (MismatchError, TimeoutError) as error:
            raise type(error)(f"every rank must encode (or pass encode=False): {error}") from None
        if len(shapes) == 1:
            return encode(*arguments, **options)
        self._is_alone = True
        try:
            return encode(*arguments, **options)
        finally:
            self._is_alone = False

    def __call__(self, call: VaeCall) -> Any:
        is_picture = isinstance(call.input, torch.Tensor) and call.input.dim() > 3
        if self._side == "encoder" and not is_picture:
            self.chosen, self.reason = "local", "only images and videos are split by rows"
            return call.alone(call.input)
        try:
            if self._is_alone:
                raise MismatchError("the inputs' shapes differ")
            result = self._share(call)
            if call.form is not None and self.chosen != "local":
                call.form.learn(self._gather_texts)
        except MismatchError:
            if self._side == "decoder":
                raise
            # Ranks may well encode an image each, and every rank has had this error.
            self.chosen, self.reason = "local", "the ranks have different inputs or encoders"
            result = call.alone(call.input)
        if self.reason and self.reason not in self._logged and self._group.size > 1:
            self._logged.add(self.reason)
            extent = "all" if self.chosen == "local" else "some"
            name = type(self._vae).__name__
            _log.warning("every rank runs %s of %s's %s: %s", extent, name, self._side, self.reason)
        if self.chosen == "local" or not torch.is_grad_enabled():
            return result
        trained = self._weights.find_trainable()
        return result if trained is None else _RefusingBackward.apply(trained, [result])

    def _share(self, call: VaeCall) -> Any:
        with contextlib.ExitStack() as request:
            with failing_on_every_rank(self._group):
                # No reload or update may come between the checksum and the decode.
                for module in (self._weights.module, getattr(self._vae, self._side)):
                    if isinstance(module, torch.nn.Module):
                        request.enter_context(as_one_request(module))
                plan, tiles = self._plan(call)
                self.chosen, self.reason = cast(Choice, plan.mode.name), plan.reason
                sharing = _core.Sharing(
                    self._settings.root, self._settings.size, self._digest(call)
                )
            if tiles:
                return self._run_own_tiles(call, tiles, sharing)
            if self.chosen == "exact":
                return self._run_exactly(call, sharing)
            if self.chosen == "local":
                return self._run_locally(call, sharing)
            core = self._group._core
            return _core.decode_pieces(core, call.input, _checked(call.whole), plan, sharing)

    def _plan(self, call: VaeCall) -> tuple[_core.DecodePlan, list[TileCall]]:
        """Gathers the facts from which the engine chooses the mode, and lists the VAE's tiles."""
        if not isinstance(call.input, torch.Tensor):
            raise InvalidArgumentError(f"a latent is a tensor, not {type(call.input).__name__}")
        request, mode = call.request, self._settings.mode
        request.obstacle = self._find_obstacle(call)
        tiles: list[TileCall] = []
        if call.tiled is not None and not request.obstacle:
            is_forced = request.must_tile or mode == "tile"
            if is_forced or (mode == "auto" and request.tiling_enabled):
                try:
                    tiles = self._own_tiles.rehearse(call.tiled, call.input)
                except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
                    request.obstacle = f"its tiling cannot be followed: {error}"
            if not is_forced and len({each.tile for each in tiles}) < 2:
                # The VAE may still tile in time, or in a way that was not seen.
                tiles = []
                call.whole = call.alone if mode == "auto" else call.whole
            request.must_tile, request.tiling_enabled = bool(tiles), False
        wanted = _core.DecodeMode.__members__[mode]
        return _core.plan_decode(
            request, list(call.input.shape), wanted, self._settings.halo
        ), tiles

    def _find_obstacle(self, call: VaeCall) -> str:
        tensors = [each for each in call.others if isinstance(each, torch.Tensor)]
        if torch.is_grad_enabled():
            if any(each.requires_grad for each in (call.input, *tensors)):
                return (
                    "the input requires a gradient, and sharing records none (use torch.no_grad())"
                )
            if self._side == "encoder" and self._weights.find_trainable() is not None:
                return "its weights require a gradient (encode under torch.no_grad())"
        plain = bool | int | float | str | torch.Tensor | None
        # The engine cuts its pieces from the input alone.
        is_cut = self._settings.mode == "patch" or (
            self._settings.mode == "tile" and call.tiled is None
        )
        if not all(isinstance(each, plain) for each in call.others) or (
            is_cut and any(each.dim() > 2 for each in tensors)
        ):
            return f"the {self._side} was given more than a latent and plain settings"
        return ""

    def _digest(self, call: VaeCall) -> int | None:
        """Returns a checksum of the weights and of the further tensors, such as a timestep."""
        if self._group.size == 1:
            return None
        tensors = [each for each in call.others if isinstance(each, torch.Tensor)]
        return _digest_of([self._side, self._weights.take(), _core.fingerprint_values(tensors)])

    def _run_own_tiles(
        self, call: VaeCall, tiles: Sequence[TileCall], sharing: _core.Sharing
    ) -> torch.Tensor | None:
        def work(workers: _core.Group) -> torch.Tensor | None:
            assert call.tiled is not None
            return self._own_tiles.share(Group(workers), call.tiled, call.input, tiles)

        how = f"a pass in {len(tiles)} calls on tiles with checksum {_digest_of(tiles)}"
        return _core.run_shared(self._group._core, how, call.input, sharing, work)

    def _run_exactly(self, call: VaeCall, sharing: _core.Sharing) -> Any:
        work = functools.partial(self._run_bands, call)
        result = _core.run_shared(self._group._core, "an exact pass", call.input, sharing, work)
        if result is not None:
            return result
        # The ranks that had no band learn the reason too.
        self.chosen, self.reason = "local", next(filter(None, self._gather_texts(self.reason)))
        if self._settings.mode != "auto":
            raise InvalidArgumentError(
                f"cannot decode in mode 'exact': {self.reason}; 'auto' would decode locally"
            )
        return self._run_locally(call, sharing)

    def _run_bands(self, call: VaeCall, workers: _core.Group) -> torch.Tensor | None:
        """Returns the result on the first rank, unless the model turns out not to split."""
        height = call.input.shape[-2]
        unit = _compression_of(self._vae) if self._side == "encoder" else 1
        starts = _core.band_starts(max(height // unit, 1), workers.size)
        holders = workers.subgroup(list(range(len(starts))))
        if holders is None:
            return None
        if holders.size == 1:
            result = call.whole(call.input)
            if isinstance(result, torch.Tensor):
                return result
            self.reason = f"the result is a {type(result).__name__}, and not a tensor"
            return None
        run = BandRun(holders, self._name_layers())
        whole = None

        def work() -> None:
            nonlocal whole
            try:
                whole = run.run(call.whole, call.input, [*(unit * each for each in starts), height])
                self.reason = run.gathered
            except Unsplittable as error:
                self.reason = str(error)

        _core.run_queued(holders, call.input.device, work)
        return whole

    def _run_locally(self, call: VaeCall, sharing: _core.Sharing) -> Any:
        """Works alone. A result that is not a tensor, such as a tuple, is returned as it is."""
        results = []

        def run(given: torch.Tensor) -> torch.Tensor:
            results.append(call.alone(given))
            return results[0] if isinstance(results[0], torch.Tensor) else given

        tensor = _core.decode_locally(self._group._core, call.input, run, sharing)
        return tensor if isinstance(results[0], torch.Tensor) else results[0]

    def _gather_texts(self, text: str) -> list[str]:
        mine = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
        return [bytes(each.tolist()).decode() for each in self._group.all_gather(mine)]

    def _name_layers(self) -> dict[int, str]:
        model = getattr(self._vae, self._side)
        if not isinstance(model, torch.nn.Module):
            return {}
        return {id(layer): name for name, layer in model.named_modules(prefix=self._side)}


def _compression_of(vae: object) -> int:
    """Guesses how many of an image's rows make a latent's. With a wrong guess, more rows move."""
    # Diffusers warns when a setting is read as an attribute of the model.
    config = getattr(vae, "config", None)
    name = "spatial_compression_ratio"
    ratio = vars(vae).get(name) or getattr(config, name, None)
    if isinstance(ratio, int) and ratio > 0:
        return ratio
    widths = getattr(config, "block_out_channels", None)
    return 1 << len(widths) - 1 if isinstance(widths, Sequence) and widths else 8


def _digest_of(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest(), "little")


def _checked(decode: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    def run(latent: torch.Tensor) -> torch.Tensor:
        image = decode(latent)
        if not isinstance(image, torch.Tensor):
            raise InvalidArgumentError(
                f"the decoder must return a tensor, not {type(image).__name__}"
            )
        return image

    return run
