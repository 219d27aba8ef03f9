"""Tests the TransferQueue backend, through TransferQueue's public interfaces.

test_transferqueue.py runs these in a network namespace, since Ray listens on every interface.
"""

import asyncio
import concurrent.futures
import multiprocessing
import runpy

import numpy as np
import pytest
import ray
import torch
import transfer_queue as tq
from launching import eventually
from omegaconf import OmegaConf
from tensordict import NonTensorStack, TensorDict

import towline
import towline.integrations.transferqueue


@pytest.fixture(scope="module", autouse=True)
def cluster():
    ray.init(num_cpus=4, include_dashboard=False, object_store_memory=80 * 2**20)
    yield
    ray.shutdown()


def begin(**section):
    return tq.init(
        OmegaConf.create({"backend": {"storage_backend": "Towline", "Towline": section}})
    )


def jagged(rows):
    return torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)


def keys_for(count):
    return [f"key {number}" for number in range(count)]


def assert_rows(got, wanted):
    for row, expected in zip(got.unbind(), wanted, strict=True):
        torch.testing.assert_close(row, expected, rtol=0, atol=0)


@pytest.fixture(scope="class")
def queue():
    # This uses ucx, which registers memory wherever it runs.
    yield begin(capacity="16 MiB", backend="ucx", token="not for logs")
    tq.close()


@pytest.mark.usefixtures("queue")
class TestWithItsOwnNodes:
    def test_every_kind_of_value_comes_back(self):
        tensors = {
            "dense": torch.rand(4, 5, 3),
            "strided": torch.rand(6, 4).t().to(torch.bfloat16)[:, ::2],
            "scalar": torch.tensor([True, False, True, True]),
            "ragged": [torch.arange(length, dtype=torch.int16) for length in (3, 0, 7, 1)],
            "ragged inside": [torch.rand(3, length) for length in (2, 5, 1, 4)],
        }
        objects = ["text", {"array": np.arange(3), "none": None}, torch.arange(2), {1, 2}]
        fields = {
            **tensors,
            "ragged": jagged(tensors["ragged"]),
            "ragged inside": torch.nested.nested_tensor(tensors["ragged inside"]),
            "a@b": NonTensorStack(*objects),
        }
        tq.kv_batch_put(keys_for(4), "kinds", TensorDict(fields, batch_size=4))

        got = tq.kv_batch_get(keys_for(4), "kinds")
        for name, rows in tensors.items():
            assert_rows(got[name], list(rows))
        text, mapping, tensor, members = got["a@b"]
        assert (text, mapping["array"].tolist(), mapping["none"]) == ("text", [0, 1, 2], None)
        assert (tensor.tolist(), set(members)) == ([0, 1], {1, 2})
        some = tq.kv_batch_get(["key 2", "key 0"], "kinds", select_fields="ragged")
        assert_rows(some["ragged"], [tensors["ragged"][2], tensors["ragged"][0]])

    def test_a_batch_is_one_arena_grouped_by_dtype_and_is_the_readers_own(self):
        fields = {"a": torch.rand(3, 64), "b": torch.ones(3, 32).long(), "c": torch.rand(3, 64)}
        tq.kv_batch_put(keys_for(3), "arena", TensorDict(fields, batch_size=3))
        got = tq.kv_batch_get(keys_for(3), "arena")
        a, b, c = (got[name].values() for name in "abc")
        assert [c.data_ptr() - a.data_ptr(), b.data_ptr() - c.data_ptr()] == [a.nbytes, c.nbytes]
        assert a.untyped_storage().nbytes() == a.nbytes
        a.zero_()
        assert_rows(tq.kv_batch_get(keys_for(3), "arena")["a"], fields["a"])
        assert not a.any()

    def test_overwritten_and_cleared_memory_is_reused_with_no_new_registration(self):
        agent, registrations = tq.get_client().storage_manager.storage_client.agent, set()
        for step in range(12):  # This puts 24 times 3 MiB through a node of 16 MiB.
            for _ in range(2):
                rows = [torch.rand(190_000 + step) for _ in range(4)]
                tq.kv_batch_put(keys_for(4), "reuse", TensorDict({"x": jagged(rows)}, batch_size=4))
                assert_rows(tq.kv_batch_get(keys_for(4), "reuse")["x"], rows)
            tq.kv_clear(keys_for(4), "reuse")
            registrations.add(agent.stats()["registrations"])
        assert len(registrations) == 1
        assert 0 not in registrations
        assert not tq.kv_list("reuse").get("reuse")

    def test_a_full_node_refuses_and_keeps_the_old_value(self):
        tq.kv_put("key", "full", {"x": torch.arange(3)})
        with pytest.raises(Exception, match="the pool is full"):
            tq.kv_put("key", "full", {"x": torch.zeros(2**22).long()})
        assert_rows(tq.kv_batch_get("key", "full")["x"], [torch.arange(3)])

    def test_the_batch_and_asynchronous_interfaces_and_threads(self):
        client, data = tq.get_client(), torch.rand(6, 10)
        put = client.put(TensorDict({"x": data}, batch_size=6), partition_id="batch")
        meta = client.get_meta(["x"], batch_size=6, partition_id="batch", task_name="train")
        order = [put.global_indexes.index(index) for index in meta.global_indexes]
        assert_rows(client.get_data(meta)["x"], data[order])
        client.clear_samples(meta)

        async def round_trip():
            await tq.async_kv_put("key", "async", {"x": data})
            return await tq.async_kv_batch_get("key", "async")

        assert_rows(asyncio.run(round_trip())["x"], [data])

        def work(number):
            own = torch.full((2, 1000), number)
            tq.kv_batch_put(keys_for(2), f"thread {number}", TensorDict({"x": own}, batch_size=2))
            assert_rows(tq.kv_batch_get(keys_for(2), f"thread {number}")["x"], own)

        with concurrent.futures.ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(12)))

    def test_a_forked_child_is_refused_and_harms_nothing(self):
        tq.kv_put("key", "fork", {"x": torch.arange(3)})
        client = tq.get_client().storage_manager.storage_client

        def child():
            with pytest.raises(towline.Error, match="forked child"):
                client.get(["0@x"])
            client.close()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join(60)
        assert process.exitcode == 0
        assert_rows(tq.kv_batch_get("key", "fork")["x"], [torch.arange(3)])

    def test_the_token_is_not_in_the_configurations_text(self, queue):
        assert "not for logs" not in f"{queue}"


def test_a_given_pool_holds_the_values_until_the_queue_closes(start_node):
    first = start_node()
    start_node("--join", first.address)
    begin(pool=first.address)
    data = torch.rand(32, 100)
    tq.kv_batch_put(keys_for(32), "train", TensorDict({"x": data}, batch_size=32))
    assert_rows(tq.kv_batch_get(keys_for(32), "train")["x"], data)
    with towline.Pool(first.address) as pool:
        assert [node.used > 0 for node in pool.nodes()] == [True, True]
        tq.close()
        eventually(lambda: not any(node.used for node in pool.nodes()))


def test_the_example_needs_no_settings(root, capsys):
    runpy.run_path(root / "examples/transferqueue_rollouts.py", run_name="__main__")
    assert "question rollout-3: [0, 1, 2, 3, 4] earned 0.25" in capsys.readouterr().out
