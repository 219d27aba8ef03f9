"""Defines `KvCache`, which offers a prefill worker's KV pages and pulls them into decode's."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from .. import _core
from .._common import arguments
from .._common.closing import Closing, close_at_exit
from .._common.errors import InvalidArgumentError
from .._core import KvOffer, KvPull
from .._storage.arena import borrow
from .._transport.agent import Agent, Rows

Layer = torch.Tensor | Sequence[torch.Tensor]


def _name_tensors(
    layers: Iterable[Layer] | Mapping[str, Layer],
) -> tuple[dict[str, torch.Tensor], int]:
    """Returns the layers' tensors by name and in order, and the number of tensors in a layer."""
    if not isinstance(layers, Iterable):
        raise InvalidArgumentError(f"a cache is a sequence of layers, not {type(layers).__name__}")
    named = layers.items() if isinstance(layers, Mapping) else enumerate(layers)
    tensors: dict[str, Any] = {}
    counts = set()
    for name, layer in named:
        parts = layer if isinstance(layer, list | tuple) else [layer]
        counts.add(len(parts))
        for index, part in enumerate(parts):
            tensors[f"layers[{name}]" + (f"[{index}]" if parts is layer else "")] = part
    if len(counts) != 1:
        raise InvalidArgumentError("a cache has one or more layers, each of as many tensors")
    return tensors, counts.pop()


def _heads_by_tensor(heads: Sequence[int | Sequence[int]], layers: int, each: int) -> list[int]:
    if len(heads) != layers:
        raise InvalidArgumentError(f"`heads` has {len(heads)} entries for {layers} layers")
    listed = []
    for entry in heads:
        numbers = entry if isinstance(entry, Sequence) else [entry] * each
        if len(numbers) != each:
            raise InvalidArgumentError(f"`heads` has {entry!r} for a layer of {each} tensors")
        listed += [arguments.whole_number(number, "`heads`", least=1) for number in numbers]
    return listed


def _pages(pages: Rows) -> bytes:
    packed = arguments.rows(pages, "`pages`")
    if packed is None:
        raise InvalidArgumentError("`pages` must be a sequence of page numbers, not None")
    return packed


class KvCache(Closing):
    """One rank's paged KV cache, which offers its pages and pulls those of other caches.

    A layer is a tensor, or a tuple such as (keys, values). `layout` has a letter for each of their
    dimensions: `p` the page, `t` the token within it, `h` the head, `d` the rest, and `k` keys or
    values. There need be no `k` or `h`.

    The model's `heads` are divided among the `ranks` in order. If there are more ranks than heads,
    several ranks hold the same head. `heads` may also list a number for each layer, or for each
    layer a tuple with a number for each of its tensors.

    A pipeline stage has the model's layers from `first_layer` on, of `total_layers`. The two sides
    of a hand-off may differ in ranks, stages, page size and layout.
    """

    def __init__(
        self,
        agent: Agent,
        layers: Iterable[Layer] | Mapping[str, Layer],
        layout: str = "kpthd",
        *,
        rank: int = 0,
        ranks: int = 1,
        heads: int | Sequence[int | Sequence[int]] | None = None,
        first_layer: int = 0,
        total_layers: int | None = None,
    ) -> None:
        arguments.check_instance(agent, Agent)
        tensors, each = _name_tensors(layers)
        listed: list[int] = []
        if isinstance(heads, Sequence):
            listed = _heads_by_tensor(heads, len(tensors) // each, each)
            heads = None
        self._core = _core.KvCache(
            agent._core,
            borrow(tensors),
            arguments.text(layout, "`layout`"),
            each,
            arguments.whole_number(rank, "`rank`"),
            arguments.whole_number(ranks, "`ranks`", least=1),
            arguments.optional_number(heads, "`heads`", least=1),
            listed,
            arguments.whole_number(first_layer, "`first_layer`"),
            arguments.optional_number(total_layers, "`total_layers`", least=1),
        )
        close_at_exit(self._core)

    def offer(
        self,
        pages: Rows,
        tokens: int,
        *,
        lease: float = 30.0,
        layerwise: bool = False,
        number: int | None = None,
    ) -> KvOffer:
        """Offers the first `tokens` tokens of `pages`, which must not change until it ends.

        The offer ends when every decode rank has pulled, when one fails or dies, or after `lease`
        seconds with no layer announced and no message from a reader. With `layerwise`, each layer
        waits for its `announce`. A `number` must be above the last one that this cache used; see
        `ticket`.
        """
        seconds = arguments.seconds(lease)
        if seconds is None:
            raise InvalidArgumentError("a lease is a number of seconds, not None")
        count = arguments.whole_number(tokens, "`tokens`")
        chosen = arguments.optional_number(number, "`number`", least=1)
        return self._core.offer(_pages(pages), count, seconds, bool(layerwise), chosen)

    def pull(
        self,
        tickets: str | Iterable[str],
        pages: Rows,
        *,
        start: int = 0,
        tokens: int | None = None,
        after: _core.Event | None = None,
        timeout: float | None = None,
    ) -> KvPull:
        """Starts filling the tokens from `start` up to `tokens`, by default to the offer's end.

        `pages` is the request's page table from its first token. Each decode rank passes a ticket
        from every prefill rank. With `tokens=0`, the pull only releases the offers.

        Wrong pages or tickets raise here. Any other error fails the pull, and ends the offers.
        """
        return self._core.pull(
            arguments.names(tickets, "`tickets`"),
            _pages(pages),
            arguments.whole_number(start, "`start`"),
            arguments.optional_number(tokens, "`tokens`"),
            arguments.seconds(timeout),
            arguments.after(after),
        )

    def renew(self, tickets: str | Iterable[str]) -> None:
        """Restarts the offers' leases, for a request that must wait before it is pulled.

        Each decode rank passes all of the tickets. This does not wait, and ignores a failure.
        """
        self._core.renew(arguments.names(tickets, "`tickets`"))

    @property
    def origin(self) -> str:
        """The text that identifies this cache in all of its tickets."""
        return self._core.origin

    @staticmethod
    def ticket(origin: str, number: int) -> str:
        """Returns the ticket that offer `number` will have. A pull of it waits for that offer."""
        known = arguments.text(origin, "an origin"), arguments.whole_number(number, "`number`", 1)
        return _core.KvCache.ticket(*known)

    def close(self) -> None:
        """Cancels the cache's offers and pulls. The agent stays open."""
        self._core.close()
