"""An extension of vLLM's worker, through which tests look at each rank and inject faults."""

from unittest import mock

from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

import towline
from towline.integrations.vllm import _update


class Probe:
    def bytes_received(self):
        return self.weight_transfer_engine.bytes_received

    def bytes_held(self):
        return sum(each.nbytes for each in self.get_model().parameters())

    def bytes_to_reload(self):
        """Reloads through the loader, and returns what the transport counted."""
        close, counts = towline.Pool.close, []
        towline.Pool.close = lambda pool: (counts.append(pool.agent.stats()), close(pool))
        try:
            self.reload_weights()
        finally:
            towline.Pool.close = close
        return sum(each["bytes_read"] for each in counts)

    def route_to_own_experts(self):
        """Mends expert parallelism on the CPU, where vLLM ignores which experts a rank holds."""
        apply = CPUUnquantizedExperts.apply

        def routed(experts, *, topk_ids, expert_map, **rest):
            apply(experts, topk_ids=expert_map[topk_ids], expert_map=None, **rest)

        CPUUnquantizedExperts.apply = routed

    def open_older_once(self, rank):
        """Has a rank see what it would if it opened the newest version just before a publish."""
        open_version = towline.Pool.open

        def early(pool, name, _version):
            towline.Pool.open = open_version
            return pool.open(name, pool.open(name).version - 1)

        if self.rank == rank:
            towline.Pool.open = early

    def reloads_finished(self):
        return _update.finish_reload.call_count

    def fail_once(self, rank):
        _update.finish_reload = mock.Mock(wraps=_update.finish_reload)
        reload = towline.Reloader.reload

        def failing(*_):
            towline.Reloader.reload = reload
            raise towline.ResourceError("injected")

        if self.rank == rank:
            towline.Reloader.reload = failing
