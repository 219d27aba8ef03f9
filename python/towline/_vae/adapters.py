"""Hooks the decode of each kind of VAE, and reads its tile settings."""

import dataclasses
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import _core

Decode = Callable[[torch.Tensor], torch.Tensor]


@dataclasses.dataclass
class DecodeCall:
    """A decode that a VAE was asked for, in terms that are the same for every kind."""

    latent: torch.Tensor
    whole: Decode  # This decodes without tiling.
    tile: Decode
    alone: Decode  # This does what the VAE would have done by itself, with or without tiling.
    request: _core.DecodeRequest
    finish_tiles: Decode = lambda image: image


SharedDecode = Callable[[DecodeCall], Any]


class Hook:
    """Replaces one object's method with `body`, whose first argument is the original method."""

    def __init__(self, target: object, name: str, body: Callable[..., Any]) -> None:
        self._slots, self._name, self._body = vars(target), name, body
        self._was_own = name in self._slots
        self.__wrapped__ = getattr(target, name)
        self.active = True
        self._slots[name] = self

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not self.active:
            return self.__wrapped__(*arguments, **options)
        # A compiled caller must not trace the body. Dynamo is not imported here, as that takes
        # seconds.
        body = torch.compiler.disable(self._body) if "torch._dynamo" in sys.modules else self._body
        return body(self.__wrapped__, *arguments, **options)

    def remove(self) -> None:
        # If another library has wrapped the hook since, the hook stays and passes calls on.
        self.active = False
        if self._slots.get(self._name) is not self:
            return
        if self._was_own:
            self._slots[self._name] = self.__wrapped__
        else:
            del self._slots[self._name]


def adapt(vae: Any, share: SharedDecode) -> list[Hook]:
    """Sends the VAE's decodes to `share`.

    `decode` itself is left alone, and with it batch slicing and other libraries' hooks.
    """
    # A subclass that overrides decoding or tiling does not get its base class's adapter.
    methods = (getattr(type(vae), name, None) for name in ("_decode", "tiled_decode"))
    owners = {getattr(method, "__qualname__", "").partition(".")[0] for method in methods}
    if owners in ({"AutoencoderKL"}, {"AutoencoderKLFlux2"}):
        return _KLAdapter(vae, share).hooks
    if owners == {"AutoencoderKLWan"}:
        return _WanAdapter(vae, share).hooks
    body = functools.partial(_call_decoder, vae, share)
    if isinstance(vae.decoder, torch.nn.Module):
        return [Hook(vae.decoder, "forward", body)]
    return [Hook(vae, "decoder", body)]


def _call_decoder(
    vae: object, share: SharedDecode, decoder: Callable[..., Any], *arguments: Any, **options: Any
) -> Any:
    if arguments:
        latent, *rest = arguments
        others = [*rest, *options.values()]

        def decode(part: torch.Tensor) -> Any:
            return decoder(part, *rest, **options)

    else:
        name = next(iter(options), "")
        latent, *others = options.values() or [None]

        def decode(part: torch.Tensor) -> Any:
            return decoder(**{**options, name: part})

    request = _core.DecodeRequest(_tiling_of(vae), False, False)
    if getattr(vae, "use_tiling", False):
        request.tiled_by = type(vae).__name__
    if not all(isinstance(other, bool | int | float | str | None) for other in others):
        request.obstacle = "the decoder was given more than a latent and plain settings"
    return share(DecodeCall(latent, decode, decode, decode, request))


def _tiling_of(vae: object) -> _core.Tiling:
    """Reads the tile settings of an `AutoencoderKL`. Another VAE may lack any of them."""

    def setting(name: str, kind: type = int) -> Any:
        value = getattr(vae, name, None)
        return value if isinstance(value, int | kind) else None

    size, pixels = setting("tile_latent_min_size"), setting("tile_sample_min_size")
    return _core.tiling_by_overlap(size, setting("tile_overlap_factor", float), pixels)


class _KLAdapter:
    """Adapts `AutoencoderKL`, whose `_decode` either decodes or calls `tiled_decode`."""

    def __init__(self, vae: Any, share: SharedDecode) -> None:
        self._vae, self._share = vae, share
        self._module = sys.modules[type(vae)._decode.__module__]
        self._untiled = vae._decode
        self.hooks = [
            Hook(vae, "_decode", functools.partial(self._decode, False)),
            Hook(vae, "tiled_decode", functools.partial(self._decode, True)),
        ]

    def _decode(
        self, must_tile: bool, method: Callable[..., Any], z: torch.Tensor, return_dict: bool = True
    ) -> Any:
        def alone(latent: torch.Tensor) -> Any:
            self.hooks[1].active = False
            try:
                return method(latent, return_dict=False)[0]
            finally:
                self.hooks[1].active = True

        request = _core.DecodeRequest(self._tiling(), bool(self._vae.use_tiling), must_tile)
        image = self._share(
            DecodeCall(z, self._whole, self._tile, alone, request, self._finish_tiles)
        )
        return self._module.DecoderOutput(sample=image) if return_dict else (image,)

    def _whole(self, latent: torch.Tensor) -> Any:
        enabled, self._vae.use_tiling = self._vae.use_tiling, False
        try:
            return self._untiled(latent, return_dict=False)[0]
        finally:
            self._vae.use_tiling = enabled

    def _tile(self, latent: torch.Tensor) -> Any:
        return self._whole(latent)

    def _tiling(self) -> _core.Tiling:
        return _tiling_of(self._vae)

    def _finish_tiles(self, image: torch.Tensor) -> torch.Tensor:
        return image


class _WanAdapter(_KLAdapter):
    """Adapts Wan's video VAE, which decodes by frames, and blends before it unfolds and clamps."""

    def _tile(self, latent: torch.Tensor) -> Any:
        vae = self._vae
        vae.clear_cache()
        try:
            frames = [
                vae.decoder(
                    vae.post_quant_conv(frame),
                    feat_cache=vae._feat_map,
                    feat_idx=[0],
                    first_chunk=index == 0,
                )
                for index, frame in enumerate(latent.split(1, dim=2))
            ]
        finally:
            vae.clear_cache()
        return torch.cat(frames, dim=2)

    def _tiling(self) -> _core.Tiling:
        vae = self._vae
        size = [vae.tile_sample_min_height, vae.tile_sample_min_width]
        stride = [vae.tile_sample_stride_height, vae.tile_sample_stride_width]
        scale, fold = vae.spatial_compression_ratio, vae.config.patch_size or 1
        return _core.tiling_by_pixels(size, stride, scale, fold)

    def _finish_tiles(self, image: torch.Tensor) -> torch.Tensor:
        if self._vae.config.patch_size is not None:
            image = self._module.unpatchify(image, patch_size=self._vae.config.patch_size)
        return image.clamp(-1.0, 1.0)
