"""Defines the messages between a scheduler and its workers, and from prefill to decode."""

from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ..._common.errors import FormatError

# Each of these has an entry for each KV cache group.
Tables = tuple[list[int], ...]
Tickets = list[list[str]]

# A fingerprint that has a sum of this name is unknown, and matches no other.
UNKNOWN_WEIGHTS = "unknown"


@dataclass(frozen=True)
class WeightReport:
    """One rank's part of the model's fingerprint."""

    epoch: int  # The weights were read in this epoch of the scheduler's.
    revision: int  # How many times the terms have changed.
    terms: frozenset[tuple[str, int]]  # Each has the name of the sum that it is a part of.


@dataclass(frozen=True)
class WorkerReports(KVConnectorWorkerMetadata):
    """Workers send this after they have read their weights, or registered their caches, again."""

    # Both of these are by rank.
    weights: dict[int, WeightReport]
    origins: dict[int, dict[int, str]]

    def aggregate(self, other: "WorkerReports") -> "WorkerReports":
        return WorkerReports(self.weights | other.weights, self.origins | other.origins)


@dataclass(frozen=True)
class WorkerHandshake(KVConnectorHandshakeMetadata):
    """Each worker sends this to its scheduler at the start, and on waking."""

    origins: dict[int, str]  # These are by group. A worker that only decodes has none.
    orders: frozenset[str]  # These say how the worker's attention backends arrange a block.
    granule: int  # This many tokens must move together.
    weights: WeightReport
    # Under `external_launcher` a scheduler hears only its own worker, which speaks for all.
    later_ranks: tuple["WorkerHandshake", ...] = ()


@dataclass(frozen=True)
class OfferOrder:
    """Tells workers to offer pages that were computed with each rank's weights at `revisions`."""

    request_id: str
    number: int
    tables: Tables
    tokens: int
    revisions: tuple[int, ...]


@dataclass(frozen=True)
class PullOrder:
    """Tells workers to pull. With a `refusal`, they read nothing and fail with that reason."""

    request_id: str
    tickets: Tickets
    tables: Tables
    start: int
    tokens: int
    revisions: tuple[int, ...]
    refusal: str | None


@dataclass
class StepOrders(KVConnectorMetadata):
    """The scheduler sends this to every worker on each step."""

    offers: list[OfferOrder] = field(default_factory=list)
    pulls: list[PullOrder] = field(default_factory=list)
    declines: list[Tickets] = field(default_factory=list)
    renewals: list[Tickets] = field(default_factory=list)
    epoch: int = 0  # This counts the times that the weights may have changed.
    report_weights: bool = False  # True when a hand-off needs this epoch's weights.


@dataclass(frozen=True)
class Handoff:
    """Prefill sends this to decode, as JSON within a request's `kv_transfer_params`."""

    tickets: Tickets
    tokens: int
    lease: float
    encoding: str
    weights: dict[str, str]
    adapter: str
    prompt: str
    prompt_tokens: int  # The digest in `prompt` covers this many.

    @classmethod
    def parse(cls, value: Any) -> "Handoff":
        match value:
            case {
                "tickets": [*tickets],
                "tokens": int(tokens),
                "lease": int(lease) | float(lease),
                "encoding": str(encoding),
                "weights": {"": str()} as weights,
                "adapter": str(adapter),
                "prompt": str(prompt),
                "prompt_tokens": int(length),
            } if 0 < tokens <= length and lease > 0 and tickets and all(map(_is_texts, tickets)):
                return cls(tickets, tokens, lease, encoding, weights, adapter, prompt, length)
        raise FormatError("its `kv_transfer_params` are not what a TowlineConnector returned")


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(x, str) for x in value)
