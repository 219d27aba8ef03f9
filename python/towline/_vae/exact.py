"""Runs an unchanged decoder on a band of rows, or names the layer that prevents that."""

import collections
import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .. import _core
from .._common.errors import InvalidArgumentError
from .._transport.group import Group
from .adapters import Decode
from .rules import BandCall, TorchCall, Unsplittable, tensors_in
from .shapes import ShapesOnly, placeholder_like

# One trial latent has this many rows, and the other at least as many as the real one. Both counts
# are primes, so that no other dimension is mistaken for the rows.
_FEW_ROWS = 5
_TRIAL_COLUMNS = 4

Watch = Callable[[TorchCall], None]


class RowSplitter:
    """Tries whether a decoder can be split by rows, and runs the decodes that can."""

    def __init__(self, vae: Any, group: Group, size: int | None) -> None:
        self._vae, self._group, self._size = vae, group, size or group.size
        # This caches the obstacle for each decoder state and latent shape. An empty one means none.
        self._obstacles: dict[object, str] = {}
        # This has the most rows with which each state of the decoder has passed a trial.
        self._tallest: dict[object, int] = {}

    def find_obstacle(self, latent: torch.Tensor, decode: Decode) -> str:
        """Returns the reason why `decode` cannot be split, or an empty string if it can.

        The trials involve no other rank, and give every rank the same answer.
        """
        if latent.dim() != 4:
            return f"only latents of 4 dimensions are split by rows, and this has {latent.dim()}"
        kinds = []
        for name, layer in self._layers():
            if isinstance(layer, torch.jit.ScriptModule):
                return f"{name!r} is TorchScript, whose operations cannot be followed"
            # Diffusers' attention layers leave their work to a `processor`.
            kinds.append((type(layer), layer.training, type(vars(layer).get("processor"))))
        state = tuple(kinds), latent.shape[1], latent.dtype, latent.device
        key = state, latent.shape
        if key not in self._obstacles:
            try:
                if latent.shape[-2] > self._tallest.get(state, -1):
                    rows = _first_prime_from(max(latent.shape[-2], _FEW_ROWS + 1))
                    self._try_narrow(latent, decode, rows)
                    self._tallest[state] = rows
                self._try_real_size(latent, decode)
                self._obstacles[key] = ""
            except InvalidArgumentError as error:
                self._obstacles[key] = str(error)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, AssertionError) as error:
                # This error is not cached, because its cause may pass, as a wrong dtype of the
                # weights does.
                return f"{self._name_layer(error)} fails on a trial latent: {error}"
        return self._obstacles[key]

    def decode(self, latent: torch.Tensor, decode: Decode, sharing: _core.Sharing) -> torch.Tensor:
        try:
            return self._decode(self._group._core, latent, decode, sharing)
        except BaseException:
            # Every rank forgets its trials, because the decoder may have changed since they ran.
            self._obstacles.clear()
            self._tallest.clear()
            raise

    def _try_narrow(self, latent: torch.Tensor, decode: Decode, most_rows: int) -> None:
        """Tries the decoder on narrow latents, which shows cheaply whether each call can split."""
        alone = self._group._core.subgroup([self._group.rank])
        assert alone is not None

        def run(rows: int, watch: Watch) -> None:
            narrow = latent.new_zeros(1, latent.shape[1], rows, _TRIAL_COLUMNS)
            self._decode(alone, narrow, decode, _core.Sharing(None, None, None), watch)

        _compare_calls(run, most_rows, [_FEW_ROWS], latent.device)

    def _try_real_size(self, latent: torch.Tensor, decode: Decode) -> None:
        """Compares the decoder's calls at the latent's height and at each band's.

        A decoder may change its calls above some area, which the latent has and a band lacks.
        """
        *leading, height, columns = latent.shape

        def run(rows: int, watch: Watch) -> None:
            placeholder = placeholder_like(latent, (*leading, rows, columns), latent.dtype)
            with self._naming_layers(), torch.no_grad(), _eagerly(), ShapesOnly(placeholder, watch):
                decode(placeholder)

        # An empty latent is left for the decode itself to refuse.
        if latent.numel() and (heights := _core.band_heights(height, self._size) - {height}):
            _compare_calls(run, height, sorted(heights), latent.device)

    @contextlib.contextmanager
    def _naming_layers(self) -> Iterator[None]:
        try:
            yield
        except Unsplittable as error:
            raise InvalidArgumentError(
                f"{self._name_layer(error)} cannot be split by rows: {error}"
            ) from None

    def _decode(
        self,
        group: _core.Group,
        latent: torch.Tensor,
        decode: Decode,
        sharing: _core.Sharing,
        watch: Watch | None = None,
    ) -> torch.Tensor:
        def decode_band(rows: torch.Tensor, band: _core.Band) -> torch.Tensor:
            if latent.shape[-2] == 1:
                return decode(rows)
            with self._naming_layers(), _eagerly(), _OnBand(band, rows, watch) as on_band:
                image = decode(rows)
            if not isinstance(image, torch.Tensor) or on_band.splits.get(image) != -2:
                raise InvalidArgumentError(
                    "the decoder's result is not a tensor whose rows come from the latent's "
                    "through PyTorch's own functions"
                )
            return image

        return _core.decode_exact(group, latent, decode_band, sharing)

    def _layers(self) -> Iterator[tuple[str, torch.nn.Module]]:
        if isinstance(self._vae, torch.nn.Module):
            named = self._vae.named_modules()
            yield from (each for each in named if each[0].partition(".")[0] != "encoder")
        elif isinstance(self._vae.decoder, torch.nn.Module):
            yield from self._vae.decoder.named_modules(prefix="decoder")

    def _name_layer(self, error: BaseException) -> str:
        names = {id(layer): name for name, layer in self._layers() if name}
        for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
            layer = frame.f_locals.get("self")
            if id(layer) in names:
                return f"{names[id(layer)]!r} ({type(layer).__name__})"
        return "the decoder"


class _OnBand(TorchFunctionMode):
    """Intercepts this thread's PyTorch calls, and tracks the dimension where each tensor splits."""

    def __init__(self, band: _core.Band, rows: torch.Tensor, watch: Watch | None) -> None:
        self._band, self._watch = band, watch
        self._rows = rows.shape[-2]
        self.splits = WeakIdKeyDictionary({rows: -2})

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        call = BandCall(self._band, self._rows, func, args, kwargs or {}, self.splits.get)
        if not any(tensor in self.splits for tensor in call.tensors):
            return call.run()
        result, split = call.run_on_band()
        if split is not None:
            if self._watch:
                self._watch(call)
            for tensor in tensors_in([result]):
                self.splits[tensor] = split
        return result


def _compare_calls(
    run: Callable[[int, Watch], None], most_rows: int, fewer: Sequence[int], device: torch.device
) -> None:
    """Refuses a decoder whose calls change with the number of rows, as they would on a band."""
    first: list[object] = []
    expected: collections.deque[object] = collections.deque()

    def record(call: TorchCall) -> None:
        first.append(call.settings())

    def compare(call: TorchCall) -> None:
        if not expected or expected.popleft() != call.settings():
            raise call.refusal("in a way that depends on the number of rows")

    for rows in (most_rows, *fewer):
        expected.extend(first)
        # A decoder that draws noise must draw the same in each trial, and the trials must not use
        # up the program's random numbers.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            run(rows, record if rows == most_rows else compare)
        if expected:
            raise InvalidArgumentError("what the decoder does depends on the number of rows")


def _first_prime_from(least: int) -> int:
    return next(n for n in itertools.count(least) if all(n % factor for factor in range(2, n)))


def _eagerly() -> contextlib.AbstractContextManager[object]:
    """Makes compiled layers run eagerly, since their kernels know nothing of bands."""
    # Nothing is compiled, and Dynamo takes seconds to import.
    if "torch._dynamo" not in sys.modules:
        return contextlib.nullcontext()
    stance: contextlib.AbstractContextManager[object] = torch.compiler.set_stance("force_eager")
    return stance
