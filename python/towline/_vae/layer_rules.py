"""Has the rules for layers that mix rows, such as convolutions, norms and attention."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional

from .. import _core
from .calls import Call, NeedsWhole, Rule, as_part
from .parts import Part, Split, resized

_TOO_THIN = "on too few rows for each rank to have some"


def on_batches(rule: Rule | None = None) -> Rule:
    """Makes a rule that runs a function as it is if ranks hold whole items, and else `rule`."""

    def either(call: Call) -> Any:
        part, split = call.input()
        # Without a batch's dimension, the first would be that of the channels.
        least = {"1d": 3, "2d": 4, "3d": 5}.get(call.name[-2:], 2)
        if split.dim == -len(part.shape) <= -least:
            return Part(call.run(), split)
        if rule is None:
            raise NeedsWhole("across the rows")
        return rule(call)

    return either


def convolve(call: Call) -> Part:
    part, _ = _image(call)
    weight, bias = call.weight(1, "weight"), call.weight(2, "bias")
    stride, dilation = (
        _sizes(call.argument(3, "stride", 1)),
        _sizes(call.argument(5, "dilation", 1)),
    )
    padding = call.argument(4, "padding", 0)
    if padding == "same":
        gaps = dilation * (weight.dim() - 2) if len(dilation) == 1 else dilation
        spans = [(size - 1) * gap for size, gap in zip(weight.shape[2:], gaps, strict=True)]
        if any(span % 2 for span in spans):
            raise NeedsWhole("with padding='same' and an even kernel")
        padding = [span // 2 for span in spans]
    padding = _sizes(0 if padding == "valid" else padding)
    options = stride, padding, dilation, call.argument(6, "groups", 1)
    output = _core.convolve(call.bands.group, part.as_rows(), weight, bias, *options)
    if output is None:
        raise NeedsWhole(_TOO_THIN)
    return Part(output.mine, Split(-2, tuple(output.bounds)))


def pad(call: Call) -> Part:
    part, split = call.input()
    amounts = list(call.argument(1, "pad"))
    if not any(amounts[-2 * split.dim - 2 : -2 * split.dim]):
        return Part(call.run(), split)
    _image(call)
    how = call.argument(2, "mode", "constant"), call.argument(3, "value")
    output = _core.pad_rows(call.bands.group, part.as_rows(), amounts, *how)
    if output is None:
        raise NeedsWhole("by a negative amount, or by more rows than a rank has")
    return Part(output.mine, Split(-2, tuple(output.bounds)), output, is_inset=True)


def shuffle(call: Call) -> Part:
    _, split = _image(call)
    if call.name == "pixel_shuffle":
        return Part(call.run(), split.scaled(call.argument(1, "upscale_factor")))
    return _shrink(call, split, call.argument(1, "downscale_factor"))


def pool(call: Call) -> Part:
    _, split = _image(call)
    size = _for_rows(call.argument(1, "kernel_size"))
    is_plain = (
        _for_rows(call.argument(2, "stride") or size) == size
        and _for_rows(call.argument(3, "padding", 0)) == 0
        and (call.name.startswith("avg") or _for_rows(call.argument(4, "dilation", 1)) == 1)
    )
    if not is_plain:
        raise NeedsWhole("with windows that overlap or are padded")
    if not call.argument(4 if call.name.startswith("avg") else 5, "ceil_mode"):
        # The rows that fill no window are dropped.
        split = Split(-2, (*split.bounds[:-1], split.length // size * size))
    return _shrink(call, split, size)


def interpolate(call: Call) -> Part:
    part, split = _image(call)
    size, factors = call.argument(1, "size"), call.argument(2, "scale_factor")
    factor = _for_rows(factors) if size is None else _for_rows(size) / split.length
    mode = call.argument(3, "mode", "nearest")
    halo = {"nearest": 0, "nearest-exact": 0, "bilinear": 1, "trilinear": 1, "bicubic": 2}.get(mode)
    if factor != int(factor) or len(part.shape) < 4:
        raise NeedsWhole("by a factor that is not whole")
    if halo is None or call.argument(4, "align_corners") or call.argument(6, "antialias"):
        raise NeedsWhole(f"in mode {mode!r}, with weights that differ by row")

    def enlarge(rows: torch.Tensor) -> Any:
        if size is None:
            return call.run_on(rows)
        sizes = [size] * (rows.dim() - 2) if isinstance(size, int) else size
        own = resized(sizes, -2, rows.shape[-2] * int(factor))
        return functional.interpolate(rows, own, mode=mode)

    return _enlarge(call, int(factor), halo, enlarge)


def convolve_transposed(call: Call) -> Part:
    _image(call)
    stride, padding, extra, dilation = (
        _for_rows(call.argument(*each))
        for each in [
            (3, "stride", 1),
            (4, "padding", 0),
            (5, "output_padding", 0),
            (7, "dilation", 1),
        ]
    )
    span = (call.weight(1, "weight").shape[-2] - 1) * dilation + 1
    if span + extra - 2 * padding != stride:
        raise NeedsWhole("and does not multiply the rows by its stride")
    halo = 0 if span == stride and padding == 0 else -(-span // stride)
    return _enlarge(call, stride, halo, call.run_on)


def group_norm(call: Call) -> Part:
    part, split = call.input()
    if len(part.shape) + split.dim < 2:
        raise NeedsWhole("with rows for channels")
    groups, eps = call.argument(1, "num_groups"), call.argument(4, "eps", 1e-5)
    affine = call.weight(2, "weight"), call.weight(3, "bias")
    positions = math.prod(part.shape[2:])
    local = part.local
    if local.is_cuda and local.dtype.itemsize == 2 and torch.is_autocast_enabled("cuda"):
        local = local.float()  # Autocast does this for PyTorch's own function.
    return Part(_core.group_norm(call.bands.group, local, positions, groups, *affine, eps), split)


def batch_norm(call: Call) -> Part:
    part, split = call.input()
    if call.argument(5, "training"):
        raise NeedsWhole("as in training (call eval() on the VAE)")
    if len(part.shape) + split.dim == 1:
        raise NeedsWhole("with rows for channels")
    return Part(call.run(), split)


def attend(call: Call) -> Part:
    """Takes this rank's queries, and its rows of the mask, with all keys and values."""
    query, key, value = (
        as_part(call.argument(*each)) for each in enumerate(["query", "key", "value"])
    )
    split = query.split
    if split is None or split.dim == -1 or call.argument(4, "dropout_p"):
        raise NeedsWhole("with dropout, or among something other than positions")
    if split.dim < -2 and not call.options.get("enable_gqa"):
        return Part(*call.run_aligned())
    if split.dim < -2 or call.argument(5, "is_causal"):
        raise NeedsWhole("with is_causal or enable_gqa")
    bands, mask = call.bands, call.argument(3, "attn_mask")
    output = functional.scaled_dot_product_attention(
        query.local,
        bands.whole(key),
        bands.whole(value),
        None if mask is None else bands.align(as_part(mask), split),
        scale=call.options.get("scale"),
        enable_gqa=bool(call.options.get("enable_gqa")),
    )
    return Part(output, split)


def multiply(call: Call) -> Part:
    """Is the rule for matrix products. `baddbmm` has a term to add before its two matrices."""
    *terms, left, right = call.operands
    if min(len(left.shape), len(right.shape)) < 2 or call.target or call.name == "__rmatmul__":
        raise NeedsWhole("on a vector, or in place")
    if len(call.arguments) < len(call.operands):
        raise NeedsWhole("with a matrix as a keyword argument")
    bands = call.bands
    if left.split is not None and left.split.dim == -1:
        if terms:
            raise NeedsWhole("across the rows")
        factor = bands.align(right, left.split.at(-2))
        return Part(_core.contract(bands.group, left.local, factor), None)
    split = left.split or right.split
    if split is None or (left.split is None and split.dim == -2):
        raise NeedsWhole("across the rows")
    # Rows of the left matrix need all of the right one, and columns of the right all of the left.
    needed = {-2: right, -1: left}.get(split.dim)
    factors = [bands.align(each, split) for each in terms]
    factors += [
        bands.whole(each) if side == split.dim and each is needed else bands.align(each, split)
        for each, side in [(left, -1), (right, -2)]
    ]
    in_order = iter(factors)
    return Part(call.run(lambda _: next(in_order)), split)


def _image(call: Call) -> tuple[Part, Split]:
    part, split = call.input()
    if split.dim != -2 or split.repeats != 1 or len(part.shape) < 3 or call.name.endswith("1d"):
        raise NeedsWhole("on a tensor whose rows are not its second-last dimension")
    return part, split


def _sizes(value: Any) -> list[int]:
    return list(value) if isinstance(value, Sequence) else [value]


def _for_rows(value: Any) -> Any:
    return _sizes(value)[-2:][0]


def _shrink(call: Call, split: Split, factor: int) -> Part:
    shrunk = split.scaled(1, factor)
    if shrunk is None or shrunk.bounds[-1] <= shrunk.bounds[-2]:
        raise NeedsWhole("on rows that do not divide evenly")
    return Part(call.run(), shrunk)


def _enlarge(
    call: Call, factor: int, halo: int, enlarge: Callable[[torch.Tensor], torch.Tensor]
) -> Part:
    """Enlarges the band together with `halo` rows of its neighbours, and cuts those off again."""
    (part, split), rank = call.input(), call.bands.rank
    bounds = split.bounds
    wanted = [
        (max(start - halo, 0), min(end + halo, bounds[-1]))
        for start, end in itertools.pairwise(bounds)
    ]
    enlarged = enlarge(_core.fetch_rows(call.bands.group, part.as_rows(), wanted))
    above, rows = bounds[rank] - wanted[rank][0], bounds[rank + 1] - bounds[rank]
    own = enlarged.narrow(-2, above * factor, rows * factor)
    return Part(own, split.scaled(factor), is_inset=halo > 0)
