"""Shares a VAE's decode and encode among the ranks of a group."""

from typing import Any, get_args

from .._common import arguments
from .._common.errors import InvalidArgumentError
from .._transport.group import Group
from .adapters import Side, VaeCall, adapt
from .hook import Hook
from .sharing import Choice, Mode, SharedSide, SharingSettings

_ATTRIBUTE = "_towline_parallel"


class ParallelVAE:
    """The handle that `parallelize_vae` returns. A `with` block undoes the change when it ends."""

    def __init__(self, vae: Any, settings: SharingSettings, encode: bool) -> None:
        self._vae, self._arguments = vae, (settings, encode)
        self._last = SharedSide(vae, "decoder", settings)
        self._sides: dict[Side, SharedSide] = {"decoder": self._last}
        if encode and callable(getattr(vae, "encoder", None)):
            # Whatever the decode's settings, each rank gets what it would have computed alone.
            exact = settings._replace(mode="auto", root=None, halo=None)
            self._sides["encoder"] = SharedSide(vae, "encoder", exact)
        self._hooks = [hook for side in self._sides for hook in adapt(vae, side, self._share)]
        if "encoder" in self._sides and hasattr(vae, "encode"):
            self._hooks.append(Hook(vae, "encode", self._sides["encoder"].encode_if_alike))
        vars(vae)[_ATTRIBUTE] = self

    @property
    def chosen(self) -> Choice | None:
        """The mode of the last decode or encode."""
        return self._last.chosen

    @property
    def reason(self) -> str:
        """The reason why every rank computed all of that, or some layer of it, if they did."""
        return self._last.reason

    def undo(self) -> None:
        """Makes the VAE work alone again. This waits for no other rank."""
        for hook in self._hooks:
            hook.remove()
        if vars(self._vae).get(_ATTRIBUTE) is self:
            del vars(self._vae)[_ATTRIBUTE]

    def __enter__(self) -> "ParallelVAE":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        settings = self._arguments[0]
        return f"<towline.ParallelVAE {settings.mode} on {settings.group!r}>"

    def _share(self, call: VaeCall) -> Any:
        self._last = self._sides[call.side]
        return self._last(call)


def parallelize_vae(
    vae: object,
    group: Group,
    mode: Mode = "auto",
    *,
    size: int | None = None,
    root: int | None = None,
    halo: int | None = None,
    encode: bool = True,
) -> ParallelVAE:
    """Makes `vae.decode` and `vae.encode` collectives, which every rank of `group` must call.

    Ranks whose latents or weights differ get MismatchError from a decode. Ranks that encode
    different inputs each do so alone. With `encode=False`, only the decode is shared.

    `vae` is a diffusers VAE, or any object with a `decoder`. The modes:

    - `exact` splits the rows, and gives the whole image's decode.
    - `tile` deals out tiles, and gives what the VAE would with `enable_tiling()`.
    - `patch` gives each rank a block and a `halo` of latent around it. It is approximate.
    - `auto` is `tile` where the VAE would tile, else `exact` where it can be, else a local decode.

    `size` ranks do the work, by default all. With `root`, that rank alone gets the image, and the
    others get zeros of its shape. A second call with the same arguments returns the first one's
    result.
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
    if not isinstance(encode, bool):
        raise InvalidArgumentError(f"encode must be True or False, not {encode!r}")
    if not callable(getattr(vae, "decoder", None)) or not hasattr(vae, "__dict__"):
        advice = " (pass its `vae`)" if hasattr(vae, "vae") else ""
        raise InvalidArgumentError(f"a {type(vae).__name__} has no `decoder` to take over{advice}")
    earlier: ParallelVAE | None = vars(vae).get(_ATTRIBUTE)
    settings = SharingSettings(group, mode, size, root, halo)
    if earlier is None:
        return ParallelVAE(vae, settings, encode)
    if earlier._arguments != (settings, encode):
        raise InvalidArgumentError(
            f"this VAE is already parallel with other arguments, as {earlier!r}: undo() that first"
        )
    return earlier
