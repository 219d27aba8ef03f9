"""Tracks, in vLLM's scheduler, which weights and adapters the engine's workers hold."""

import functools
import hashlib
import json
import os
import weakref
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from vllm.config import ModelConfig
from vllm.lora.request import LoRARequest
from vllm.lora.utils import get_adapter_absolute_path

from ._messages import WeightReport

# vLLM makes these calls often, and they change no weight.
_HARMLESS_CALLS = ("has_incomplete_weight_update", "flush_aux_output", "synchronize_device")
# These say how a checkpoint was saved, and not what the model computes.
_INCIDENTAL_SETTINGS = (
    "_name_or_path",
    "transformers_version",
    "dtype",
    "torch_dtype",
    "use_cache",
)

_watchers: "weakref.WeakSet[EngineWeights]" = weakref.WeakSet()


@functools.cache
def _watch_engine_calls() -> None:
    """Wraps the methods by which a program reaches the workers, since vLLM has no hook for this."""
    from vllm.v1.engine.core import EngineCore

    call_workers, add_lora = EngineCore.collective_rpc, EngineCore.add_lora

    @functools.wraps(call_workers)
    def watched_call(self: Any, method: Any, *arguments: Any, **options: Any) -> Any:
        if method not in _HARMLESS_CALLS:
            for watcher in _watchers:
                watcher.epoch += 1
        return call_workers(self, method, *arguments, **options)

    @functools.wraps(add_lora)
    def watched_add(self: Any, lora_request: LoRARequest) -> Any:
        for watcher in _watchers:
            watcher.adapter(lora_request)
        return add_lora(self, lora_request)

    EngineCore.collective_rpc, EngineCore.add_lora = watched_call, watched_add


def _essentials(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {str(k): _essentials(v) for k, v in value.items() if k not in _INCIDENTAL_SETTINGS}


class _Adapter(NamedTuple):
    stats: list[tuple[str, int, int]]
    digest: str | None


class EngineWeights:
    """Joins the ranks' reports into a fingerprint, unless the user has given a `label`.

    A call to the workers starts a new epoch, whose weights are unknown until each rank reports.
    """

    def __init__(self, config: ModelConfig, label: str | None) -> None:
        self._label = label
        settings = _essentials(config.hf_config.to_dict())
        self._settings = json.dumps(settings, sort_keys=True, default=lambda x: type(x).__name__)
        self._reports: dict[int, WeightReport] = {}
        self._adapters: dict[int, _Adapter] = {}
        self._downloads: dict[tuple[int, str], Path] = {}
        self.epoch = 0
        self.changed_in = 0  # What was cached before this epoch may come from other weights.
        self._last_known = 0
        self._first_unchecked: int | None = None
        # The digest under "" is of all weights. Each other is of the experts in the format named.
        self.digests: dict[str, str] = {}
        self.revisions: tuple[int, ...] = ()
        _watch_engine_calls()
        _watchers.add(self)

    @property
    def known(self) -> bool:
        """True when `digests` and `revisions` are up to date."""
        return all(report.epoch == self.epoch for report in self._reports.values())

    def note_unchecked_step(self) -> None:
        """Notes that the model is about to run while its weights are unknown."""
        if self._first_unchecked is None:
            self._first_unchecked = self.epoch

    def update(self, reports: dict[int, WeightReport]) -> bool:
        """Takes some ranks' reports, and returns whether caches may hold other weights' results."""
        for rank, report in reports.items():
            earlier = self._reports.get(rank)
            if earlier and report.epoch == earlier.epoch and report.revision != earlier.revision:
                # This rank found a change by itself, and the others may have missed it.
                self.epoch += 1
        self._reports |= reports
        if not self.known:
            return False
        revisions = tuple(report.revision for _, report in sorted(self._reports.items()))
        changed = self.epoch != self._last_known and (
            revisions != self.revisions
            # The model may have run with weights that were gone again before they were read.
            or self._first_unchecked not in (None, self.epoch)
            or self._label is not None
        )
        if revisions != self.revisions:
            self.digests = {"": f"the label {self._label!r}"} if self._label else self._add_terms()
        if changed:
            self.changed_in = self.epoch
        self.revisions, self._last_known, self._first_unchecked = revisions, self.epoch, None
        return changed

    def _add_terms(self) -> dict[str, str]:
        totals: Counter[str] = Counter({"": 0})
        for name, term in {term for each in self._reports.values() for term in each.terms}:
            totals[name] += term
        return {
            name: hashlib.sha256(f"{total % 2**64} {self._settings}".encode()).hexdigest()[:16]
            for name, total in totals.items()
        }

    def _find_folder(self, request: LoRARequest) -> Path:
        """Returns an adapter's folder, and asks a hub only once for each adapter."""
        local = Path(os.path.expanduser(request.lora_path))
        if local.is_absolute() or local.exists():
            return local
        key = request.lora_int_id, request.lora_path
        if key not in self._downloads:
            self._downloads[key] = local  # This stays if the download fails.
            self._downloads[key] = Path(get_adapter_absolute_path(request.lora_path))
        # A worker that loads the adapter again may download a later snapshot, and records it here.
        folder = self._downloads[key]
        latest = folder.parent.parent / "refs/main"
        return folder.parent / latest.read_text().strip() if latest.is_file() else folder

    def adapter(self, request: LoRARequest | None) -> str | None:
        """Returns the digest of an adapter's files, or None if they may not be what was loaded."""
        if request is None:
            return ""
        try:
            folder = self._find_folder(request)
            files = sorted(path for path in folder.glob("adapter_*") if path.is_file())
            stats = [(str(x), x.stat().st_size, x.stat().st_ctime_ns) for x in files]
            known = self._adapters.get(request.lora_int_id)
            if known and known.stats == stats and not (request.load_inplace and not known.digest):
                return known.digest
            digest = _digest_files(files) if files else None
        except OSError:
            return None
        # Workers load an adapter again only if they are told to, or after they have evicted it.
        if known and known.digest != digest and not request.load_inplace:
            digest = None
        self._adapters[request.lora_int_id] = _Adapter(stats, digest)
        return digest


def _digest_files(files: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            while chunk := file.read(1 << 20):
                digest.update(chunk)
    return digest.hexdigest()[:32]
