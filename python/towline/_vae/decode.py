"""Shares a VAE's decode among the ranks of a group."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Literal, NoReturn, cast, get_args

import torch

from .. import _core
from .._common import arguments
from .._common.errors import InvalidArgumentError
from .._model.gates import as_one_request
from .._transport.group import Group, failing_on_every_rank
from .adapters import DecodeCall, adapt
from .exact import RowSplitter
from .weights import WeightChecksum

Mode = Literal["auto", "exact", "tile", "patch"]
Choice = Literal["exact", "tile", "patch", "local"]
# These are the group, mode, size, root and halo that `parallelize_vae` was given.
_Settings = tuple[Group, Mode, int | None, int | None, int | None]

_ATTRIBUTE = "_towline_parallel"
_NEEDS_GRADIENT = "the latent requires a gradient, and a shared decode records none"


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


class ParallelVAE:
    """The handle that `parallelize_vae` returns. A `with` block undoes the change when it ends."""

    def __init__(self, vae: Any, settings: _Settings) -> None:
        self._vae, self._settings = vae, settings
        self._group, self._mode, self._size, self._root, self._halo = settings
        self._weights = WeightChecksum(vae)
        self._splitter = RowSplitter(vae, self._group, self._size)
        self._chosen: Choice | None = None
        self._reason = ""
        self._hooks = adapt(vae, self._decode)
        vars(vae)[_ATTRIBUTE] = self

    @property
    def chosen(self) -> Choice | None:
        """The mode in which the last latent was decoded."""
        return self._chosen

    @property
    def reason(self) -> str:
        """The reason why the last latent was decoded locally, if it was."""
        return self._reason

    def undo(self) -> None:
        """Makes the VAE decode alone again. This waits for no other rank."""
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

    def _decode(self, call: DecodeCall) -> Any:
        with contextlib.ExitStack() as request:
            with failing_on_every_rank(self._group):
                # No reload or update may come between the checksum and the decode.
                for module in (self._weights.module, self._vae.decoder):
                    if isinstance(module, torch.nn.Module):
                        request.enter_context(as_one_request(module))
                plan = self._plan(call)
                self._chosen, self._reason = cast(Choice, plan.mode.name), plan.reason
                weights = self._weights.take() if self._group.size > 1 else None
            image = self._run(call, plan, _core.Sharing(self._root, self._size, weights))
        if self._chosen == "local" or not torch.is_grad_enabled():
            return image
        trained = self._weights.find_trainable()
        return image if trained is None else _RefusingBackward.apply(trained, [image])

    def _plan(self, call: DecodeCall) -> _core.DecodePlan:
        """Gathers the facts from which the engine chooses the mode and the tiles."""
        if not isinstance(call.latent, torch.Tensor):
            raise InvalidArgumentError(f"a latent is a tensor, not {type(call.latent).__name__}")
        if call.latent.requires_grad and torch.is_grad_enabled():
            call.request.obstacle = _NEEDS_GRADIENT
        wanted = _core.DecodeMode.__members__[self._mode], self._halo, self._root is not None
        try_bands = functools.partial(self._splitter.find_obstacle, call.latent, call.whole)
        return _core.plan_decode(call.request, list(call.latent.shape), *wanted, try_bands)

    def _run(self, call: DecodeCall, plan: _core.DecodePlan, sharing: _core.Sharing) -> Any:
        if self._chosen == "exact":
            return self._splitter.decode(call.latent, call.whole, sharing)
        if self._chosen == "local":
            return self._run_locally(call, sharing)
        decode = _checked(call.tile if plan.in_tiles else call.whole)
        image = _core.decode_pieces(self._group._core, call.latent, decode, plan, sharing)
        return call.finish_tiles(image) if plan.in_tiles else image

    def _run_locally(self, call: DecodeCall, sharing: _core.Sharing) -> Any:
        """Decodes alone. A result that is not a tensor, such as a tuple, is returned as it is."""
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
    arguments.check_instance(group, Group)
    if mode not in get_args(Mode):
        raise InvalidArgumentError(f"mode must be 'auto', 'exact', 'tile' or 'patch', not {mode!r}")
    if size is not None and (size := arguments.whole_number(size, "size", 1)) > group.size:
        raise InvalidArgumentError(f"a group of {group.size} cannot decode on {size} ranks")
    if root is not None:
        root = group._rank(root)
    halo = arguments.optional_number(halo, "halo")
    if halo is not None and mode != "patch":
        raise InvalidArgumentError(f"a halo is for mode 'patch', not {mode!r}")
    if not callable(getattr(vae, "decoder", None)) or not hasattr(vae, "__dict__"):
        raise InvalidArgumentError(f"a {type(vae).__name__} has no `decoder` to take over")
    earlier: ParallelVAE | None = vars(vae).get(_ATTRIBUTE)
    settings = group, mode, size, root, halo
    if earlier is None:
        return ParallelVAE(vae, settings)
    if earlier._settings != settings:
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
