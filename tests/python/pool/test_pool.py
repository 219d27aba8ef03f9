import os
import socket

import pytest
import torch
import transformers
from tensors import DTYPES, assert_same, awkward, random

import towline


def test_every_dtype_and_view_comes_back(pool):
    tensors = awkward() | {str(dtype): random(dtype, 2, 6) for dtype in DTYPES}
    assert pool.publish("all", tensors) == 1
    arena = pool.pull("all")
    assert_same(arena, tensors)
    assert list(arena) == list(tensors)
    assert arena["tied"].data_ptr() == arena["plain"].data_ptr()
    assert arena["channels_last"].stride() == tensors["channels_last"].stride()
    assert pool.backend == os.environ.get("TOWLINE_TEST_BACKEND", "shm")


def test_versions(pool):
    weight = torch.zeros(3)
    assert [pool.publish("policy", {"w": weight.add_(1)}) for _ in range(3)] == [1, 2, 3]
    assert pool.pull("policy")["w"][0] == 3
    assert pool.pull("policy", version=2)["w"][0] == 2
    assert pool.remove("policy", 3) == [towline.VersionInfo("policy", 3, 1, 12)]
    assert pool["policy"].version == 2
    assert "policy" in pool
    assert "value" not in pool
    with pytest.raises(towline.NotFoundError, match=r"no 'value' \(it has 'policy'\)"):
        pool["value"]


def gpt2():
    config = transformers.GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50)
    return transformers.GPT2LMHeadModel(config)


def test_pull_into_a_module_is_in_place_and_allows_for_prefix_and_ties(pool):
    trained, model = gpt2(), gpt2()
    pool.publish("policy", trained.transformer.state_dict())
    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    assert pool.pull("policy", into=model) is model
    assert_same(model.state_dict(), trained.state_dict())
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]

    with torch.device("meta"):
        model = gpt2()
    assert_same(pool.pull("policy", into=model).state_dict(), trained.state_dict())


def test_a_mismatch_changes_nothing(pool):
    pool.publish("policy", {"a": torch.ones(4), "b": torch.ones(2, 3)})
    into = {"a": torch.zeros(4), "b": torch.zeros(3, 2)}
    cause = r"version 1 of 'policy'.*'b': its shape is \[2, 3\] at the source and \[3, 2\]"
    with pytest.raises(towline.MismatchError, match=cause):
        pool.pull("policy", into=into)
    assert into["a"].sum() == 0


def test_a_wrong_address_or_token(node):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        with pytest.raises(towline.ConnectionError, match=f"{address}: connection refused"):
            towline.Pool(address)
    with pytest.raises(towline.AccessError, match=f"{node.address}: it refused the token"):
        towline.Pool(node.address, token="wrong")


def test_a_client_outlives_a_restart(start_node, node, pool):
    pool.publish("policy", torch.ones(1))
    node.kill()
    with pytest.raises(towline.ConnectionError, match=node.address):
        pool.pull("policy")
    start_node(listen=node.address)
    assert pool.list() == []


def test_a_shared_agent(node):
    with towline.Agent() as agent:
        with towline.Pool(node.address, agent=agent) as pool:
            pool.publish("policy", torch.ones(100))
        assert agent.stats()["bytes_written"] == 400
        assert len(towline.Pool(node.address, agent=agent).list()) == 1
