"""Records the `from_pretrained` of transformers and of diffusers.

Each library loads a folder in its usual way, except that the function that would read the weights
is patched to return placeholders.
"""

import contextlib
import itertools
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.nn import Module

from .. import _core
from .._common.errors import MismatchError, NotFoundError
from .placeholders import Placeholder, Recording
from .values import LazyValue

_BASES = {
    "transformers": ("transformers.modeling_utils", "PreTrainedModel"),
    "diffusers": ("diffusers.models.modeling_utils", "ModelMixin"),
}
STEMS = {"transformers": "model", "diffusers": "diffusion_pytorch_model"}
# Only one load runs at a time, because the libraries and this module change process-wide state.
_loading_lock = threading.RLock()


def library_of(kind: type) -> str | None:
    """Returns the library that a model class or an `Auto` class comes from, if any."""
    packages = (each.__module__.partition(".")[0] for each in kind.__mro__)
    return next((package for package in packages if package in _BASES), None)


def is_library_model(model: Module) -> bool:
    bases = (getattr(sys.modules.get(module), name, ()) for module, name in _BASES.values())
    return any(isinstance(model, base) for base in bases)


class StubFolder:
    """A folder with a checkpoint's files, whose safetensors have names and dtypes but no data."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        folder = tempfile.TemporaryDirectory(prefix="towline-")
        weakref.finalize(self, folder.cleanup)
        self.path = Path(folder.name)
        for name, contents in files.items():
            if not (self.path / name).resolve().is_relative_to(self.path.resolve()):
                raise MismatchError(f"the version's file {name!r} lies outside its folder")
            (self.path / name).parent.mkdir(exist_ok=True)
            (self.path / name).write_bytes(contents)

    def list_tensors(
        self, library: str, stored: Mapping[str, LazyValue], metadata: Mapping[str, str]
    ) -> None:
        from safetensors.torch import save_file

        empty = {name: torch.empty(0, dtype=value.dtype) for name, value in stored.items()}
        path = self.path / f"{STEMS[library]}.safetensors"
        save_file(empty, path, {"format": "pt", **metadata})


@dataclass
class LibraryLoad:
    """A model as its library loaded it, with placeholders for the tensors that it took."""

    model: Module
    recording: Recording
    missing: set[str]
    unexpected: list[str]


def _names_in(files: Iterable[Any]) -> set[str]:
    from safetensors import safe_open

    names: set[str] = set()
    for file in files:
        if str(file).endswith(".safetensors"):
            with safe_open(file, "numpy") as opened:
                names.update(opened.keys())
    return names


def _is_in(folder: Path, file: Any) -> bool:
    return isinstance(file, str | Path) and Path(file).is_relative_to(folder)


@contextlib.contextmanager
def _patching_transformers(folder: Path, take: Callable[[Any], Any]) -> Iterator[None]:
    from transformers import PreTrainedModel

    original, thread = PreTrainedModel._load_pretrained_model, threading.get_ident()

    def load(model: Any, state: Any, files: Any, *rest: Any, **named: Any) -> Any:
        if threading.get_ident() != thread or not files or not _is_in(folder, files[0]):
            return original(model, state, files, *rest, **named)
        result = original(model, take(files), files, *rest, **named)
        for name, error in result[0].conversion_errors.items():
            raise MismatchError(f"cannot record how transformers converts {name!r}:\n{error}")
        # The library would next allocate and initialise whatever is missing, so a checkpoint that
        # lacks most of the model is refused here.
        own = [(k, v) for k, v in model.named_parameters() if k not in model.all_tied_weights_keys]
        missing = [(name, each) for name, each in own if each.is_meta]
        if 2 * sum(each.numel() for _, each in missing) > sum(each.numel() for _, each in own):
            raise NotFoundError(
                f"the checkpoint lacks most of a {type(model).__name__}, or has other shapes: "
                f"there is nothing for {missing[0][0]!r}, for one"
            )
        return result

    with mock.patch.object(PreTrainedModel, "_load_pretrained_model", staticmethod(load)):
        yield


@contextlib.contextmanager
def _patching_diffusers(folder: Path, take: Callable[[Any], Any]) -> Iterator[None]:
    from diffusers.models import model_loading_utils, modeling_utils

    original = model_loading_utils.load_state_dict

    def load(file: Any, *rest: Any, **named: Any) -> Any:
        return take([file]) if _is_in(folder, file) else original(file, *rest, **named)

    with (
        mock.patch.object(model_loading_utils, "load_state_dict", load),
        mock.patch.object(modeling_utils, "load_state_dict", load),
    ):
        yield


@contextlib.contextmanager
def load_on_placeholders(
    kind: Any,
    folder: Path,
    options: Mapping[str, Any],
    source: _core.Source,
    stored: Mapping[str, LazyValue],
) -> Iterator[LibraryLoad]:
    """Calls `kind.from_pretrained(folder, **options)`, where `stored` stands for the weights."""
    recording, taken = Recording(source), set[str]()

    def take(files: Any) -> dict[str, Placeholder]:
        taken.update(names := _names_in(files))
        if not names or not names <= stored.keys():
            raise MismatchError(
                f"{kind.__name__} reads {Path(files[-1]).name!r}, which is not among the "
                f"safetensors of {source.describe()}"
            )
        return {name: recording.placeholder(stored[name]) for name in sorted(names)}

    is_transformers = library_of(kind) == "transformers"
    patching = _patching_transformers if is_transformers else _patching_diffusers
    try:
        with (
            _loading_lock,
            patching(folder, take),
            recording.allowing_subclasses(),
            recording.running(),
        ):
            model, report = kind.from_pretrained(str(folder), output_loading_info=True, **options)
        if not taken:
            raise MismatchError(f"{kind.__name__} did not read the weights of {source.describe()}")
        missing, unexpected = set(report["missing_keys"]), list(report["unexpected_keys"])
        yield LibraryLoad(model, recording, missing, unexpected)
    finally:
        recording.close()


def named_tensors(model: Module) -> Iterator[tuple[str, Module, str, torch.Tensor]]:
    """Yields the name, module, attribute and tensor of each parameter and buffer, ties included."""
    for path, module in model.named_modules(remove_duplicate=False):
        for leaf, tensor in itertools.chain(module._parameters.items(), module._buffers.items()):
            if tensor is not None:
                yield f"{path}.{leaf}" if path else leaf, module, leaf, tensor
