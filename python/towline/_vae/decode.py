"""Shares a VAE's decode among the ranks of a group."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, NoReturn, get_args

import torch

from .. import _core
from .._common import arguments as _arguments
from .._common.errors import InvalidArgumentError
from .._model.gates import as_one_request
from .._transport.group import Group
from .exact import Splitter
from .kinds import Call, adapt
from .weights import WeightChecksum

Mode = Literal["auto", "exact", "tile", "patch"]
Choice = Literal["exact", "tile", "patch", "local"]

_ATTRIBUTE = "_towline_parallel"


class _RefusingBackward(torch.autograd.Function):
    """Ties an image to one of the weights, so that a loss cannot leave them out in silence."""

    @staticmethod
    def forward(_context: Any, _weight: torch.Tensor, image: list[torch.Tensor]) -> torch.Tensor:
        # An image that was an argument itself could not be changed in place afterwards.
        return image[0].detach()

    @staticmethod
    def backward(_context: Any, *_gradients: torch.Tensor) -> NoReturn:
        raise InvalidArgumentError(
            "a shared decode records no gradients for the decoder's weights (undo() it to train "
            "them, or else freeze them)"
        )


class ParallelVAE:
    """What `parallelize_vae` did to a VAE. A `with` block undoes it when it ends."""

    def __init__(
        self,
        vae: Any,
        group: Group,
        mode: Mode,
        size: int | None,
        root: int | None,
        halo: int | None,
    ) -> None:
        self._vae = vae
        self._arguments = group, mode, size, root, halo
        self._group, self._mode, self._root, self._halo = group, mode, root, halo
        self._size = size
        self._weights = WeightChecksum(vae)
        self._splitter = Splitter(vae, group, size)
        self._chosen: Choice | None = None
        self._reason = ""
        self._hooks = adapt(vae, self._decode)
        vars(vae)[_ATTRIBUTE] = self

    @property
    def chosen(self) -> Choice | None:
        """How the last latent was decoded."""
        return self._chosen

    @property
    def reason(self) -> str:
        """Why, if that was `local`."""
        return self._reason

    def undo(self) -> None:
        """The VAE decodes alone again. This waits for no other rank."""
        for hook in self._hooks:
            hook.remove()
        if vars(self._vae).get(_ATTRIBUTE) is self:
            del vars(self._vae)[_ATTRIBUTE]

    def __enter__(self) -> "ParallelVAE":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        return f"<towline.ParallelVAE {self._mode} on {self._group!r}>"

    def _decode(self, call: Call) -> Any:
        with contextlib.ExitStack() as request:
            try:
                # No reload or update may come between the checksum and the decode.
                for module in (self._weights.module, self._vae.decoder):
                    if isinstance(module, torch.nn.Module):
                        request.enter_context(as_one_request(module))
                self._chosen, self._reason = self._choose(call)
                weights = self._weights.take() if self._group.size > 1 else None
            except BaseException:
                # In place of the decode's round, so that the others hear of it.
                with self._group.round():
                    raise
            image = self._run(call, _core.Sharing(self._root, self._size, weights))
        if self._chosen == "local" or not torch.is_grad_enabled():
            return image
        trained = self._weights.find_trainable()
        return image if trained is None else _RefusingBackward.apply(trained, [image])

    def _choose(self, call: Call) -> tuple[Choice, str]:
        if not isinstance(call.latent, torch.Tensor):
            raise InvalidArgumentError(f"a latent is a tensor, not {type(call.latent).__name__}")
        if call.is_a_tile and (self._root is not None or self._mode == "tile"):
            raise InvalidArgumentError(
                f"a {type(self._vae).__name__} stitches its tiles itself, on every rank: with its "
                "tiling enabled, use neither `root` nor mode 'tile'"
            )
        obstacle = call.obstacle
        if call.latent.requires_grad and torch.is_grad_enabled():
            obstacle = "the latent requires a gradient, and a shared decode records none"
        if not obstacle:
            if call.must_tile or (self._mode == "auto" and call.would_tile):
                return "tile", ""
            if self._mode in ("tile", "patch"):
                return self._mode, ""
            obstacle = self._splitter.find_obstacle(call.latent, call.whole)
            if not obstacle:
                return "exact", ""
        if self._mode != "auto":
            raise InvalidArgumentError(
                f"cannot decode in mode {self._mode!r}: {obstacle}; 'auto' would decode locally"
            )
        return "local", obstacle

    def _run(self, call: Call, sharing: _core.Sharing) -> Any:
        where = self._group._core, call.latent
        if self._chosen == "exact":
            return self._splitter.decode(call.latent, call.whole, sharing)
        if self._chosen == "local":
            return self._run_locally(call, sharing)
        if self._chosen == "patch":
            axes = call.tiling.rows, call.tiling.columns
            patching = _core.Patching(self._halo, max(axis.size - axis.stride for axis in axes))
            return _core.decode_patches(*where, _checked(call.whole), patching, sharing)
        if call.must_tile or call.exceeds_tile:
            tiles = _core.decode_tiles(*where, _checked(call.tile), call.tiling, sharing)
            return call.finish_tiles(tiles)
        lengths = call.latent.shape[-2:] if call.latent.dim() > 1 else (1, 1)
        rows, columns = (_core.TileAxis(length, length, None, None) for length in lengths)
        one_tile = _core.Tiling(rows, columns, False)
        return _core.decode_tiles(*where, _checked(call.whole), one_tile, sharing)

    def _run_locally(self, call: Call, sharing: _core.Sharing) -> Any:
        """A result that is not a tensor, such as frames and their cache, is returned as it is."""
        results = []

        def decode(latent: torch.Tensor) -> torch.Tensor:
            results.append(call.alone(latent))
            return results[0] if isinstance(results[0], torch.Tensor) else latent

        image = _core.decode_locally(self._group._core, call.latent, decode, sharing)
        return image if isinstance(results[0], torch.Tensor) else results[0]


def parallelize_vae(
    vae: object,
    group: Group,
    mode: Mode = "auto",
    *,
    size: int | None = None,
    root: int | None = None,
    halo: int | None = None,
) -> ParallelVAE:
    """Makes `vae.decode` a collective: every rank of `group` must call it, with the same latent.

    Ranks whose latents or weights differ get MismatchError.

    `vae` is a diffusers VAE, or any object with a `decoder`. The modes:

    - `exact` splits the rows, and gives the whole image's decode.
    - `tile` deals out tiles. `AutoencoderKL` and Wan give what they would with `enable_tiling()`.
    - `patch` gives each rank a block and a `halo` of latent around it. It is approximate.
    - `auto` is `tile` where the VAE would tile, else `exact` where it can be, else a local decode.

    `size` ranks do the work, by default all. With `root`, that rank alone gets the image, and the
    others get an empty batch. A second call with the same arguments returns the first one's result.
    """
    if not isinstance(group, Group):
        raise InvalidArgumentError(f"expected a towline.Group, not {type(group).__name__}")
    if mode not in get_args(Mode):
        raise InvalidArgumentError(f"mode must be 'auto', 'exact', 'tile' or 'patch', not {mode!r}")
    if size is not None and (size := _arguments.whole_number(size, "size", 1)) > group.size:
        raise InvalidArgumentError(f"a group of {group.size} cannot decode on {size} ranks")
    if root is not None:
        root = group._rank(root)
    if halo is not None:
        halo = _arguments.whole_number(halo, "halo")
        if mode != "patch":
            raise InvalidArgumentError(f"a halo is for mode 'patch', not {mode!r}")
    if not callable(getattr(vae, "decoder", None)) or not hasattr(vae, "__dict__"):
        raise InvalidArgumentError(f"a {type(vae).__name__} has no `decoder` to take over")
    earlier: ParallelVAE | None = vars(vae).get(_ATTRIBUTE)
    if earlier is None:
        return ParallelVAE(vae, group, mode, size, root, halo)
    if earlier._arguments != (group, mode, size, root, halo):
        raise InvalidArgumentError(
            f"this VAE is already parallel with other arguments, as {earlier!r}: undo() that first"
        )
    return earlier


def _checked(decode: Callable[[torch.Tensor], Any]) -> Callable[[torch.Tensor], torch.Tensor]:
    def run(latent: torch.Tensor) -> torch.Tensor:
        image = decode(latent)
        if not isinstance(image, torch.Tensor):
            raise InvalidArgumentError(
                f"the decoder must return a tensor, not {type(image).__name__}"
            )
        return image

    return run
