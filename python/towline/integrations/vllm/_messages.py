"""Defines the messages between a scheduler and its workers, and from prefill to decode."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
)
from vllm.v1.request import Request

from ..._common.errors import FormatError


@dataclass(frozen=True)
class WorkerHandshake(KVConnectorHandshakeMetadata):
    """Each worker sends this to its scheduler once."""

    origin: str | None  # This is None for a worker that only decodes.
    encoding: str
    granule: int


@dataclass(frozen=True)
class OfferOrder:
    request_id: str
    number: int
    blocks: list[int]
    tokens: int


@dataclass(frozen=True)
class PullOrder:
    """Tells workers to pull. With a `refusal`, they read nothing and fail with that reason."""

    request_id: str
    tickets: list[str]
    blocks: list[int]
    start: int
    tokens: int
    refusal: str | None


@dataclass
class StepOrders(KVConnectorMetadata):
    """The scheduler sends this to every worker on each step."""

    offers: list[OfferOrder] = field(default_factory=list)
    pulls: list[PullOrder] = field(default_factory=list)
    declines: list[list[str]] = field(default_factory=list)


@dataclass(frozen=True)
class Handoff:
    """Prefill sends this to decode, as JSON within a request's `kv_transfer_params`."""

    tickets: list[str]
    tokens: int
    encoding: str
    prompt: str

    @classmethod
    def parse(cls, value: Any) -> "Handoff":
        match value:
            case {
                "tickets": [*tickets],
                "tokens": int(tokens),
                "encoding": str(encoding),
                "prompt": str(prompt),
            } if tokens > 0 and tickets and all(isinstance(each, str) for each in tickets):
                return cls(tickets, tokens, encoding, prompt)
        raise FormatError("its `kv_transfer_params` are not what a TowlineConnector returned")


def digest_prompt(request: Request, tokens: int) -> str:
    """Hashes the prompt, so that a proxy's mix-up cannot cache one prompt's keys as another's."""
    digest = hashlib.sha256(array("q", request.all_token_ids[:tokens]))
    if request.lora_request is not None:
        digest.update(request.lora_request.lora_name.encode())
    return digest.hexdigest()[:32]
