"""Tests hand-offs between whole engines of unlike sizes, against transformers' tokens."""

import contextlib
import json
import subprocess
import sys
import time

import psutil
import pytest
import requests
import torch
from instance import connector_config
from test_engine import generate
from tiny_models import ON_STAND_INS, build, reference_tokens
from vllm import LLM

TWO_RANKS = {"tensor_parallel_size": 2}
WINDOWS = {
    "model_type": "gemma3_text",
    "head_dim": 32,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": False,
}
# Each has a kind of model, its settings, and the arguments of prefill and of decode.
CASES = {
    "dense": ("dense", {"num_key_value_heads": 1, "vocab_size": 250}, TWO_RANKS, {}),
    "moe": ("moe", {}, TWO_RANKS, {}),
    "hybrid": ("hybrid", {}, TWO_RANKS, {}),
    "windows": ("dense", WINDOWS, {}, {}),
    "stages": (
        "hybrid",
        {"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2},
        {"pipeline_parallel_size": 2},
        {},
    ),
}


def nudge(worker):
    """Changes one element of the first layer's input norm by the least that it can."""
    for name, weight in worker.get_model().named_parameters():
        if name.endswith("layers.0.input_layernorm.weight"):
            weight.data.view(torch.int32)[5] += 1


@pytest.mark.parametrize("case", CASES)
def test_pages_are_shared_exactly_when_the_weights_are(
    case, tmp_path, pool, address, request, monkeypatch
):
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")
    kind, settings, there, here = CASES[case]
    old, new = (build(kind, seed, **settings) for seed in (0, 1))
    old.save_pretrained(tmp_path)
    pool.publish(case, old.state_dict())

    def start(role, arguments):
        engine = LLM(
            str(tmp_path),
            load_format="towline",
            model_loader_extra_config={"pool": address, "name": case},
            skip_tokenizer_init=True,
            kv_transfer_config=connector_config(role, "recompute"),
            **ON_STAND_INS | arguments,
        )
        request.addfinalizer(engine.llm_engine.engine_core.shutdown)
        return engine

    def prefilled(prompt):
        params = generate(prefill, prompt, {"do_remote_decode": True}, 1).kv_transfer_params
        del params["remote_prefill_cached_tokens"]  # Decode would report that as its own count.
        return params

    def loaded(model, params=None):
        """Checks decode's tokens, and returns how many of the prompt's it did not compute."""
        assert decode.reset_prefix_cache()
        output = generate(decode, prompt, params or prefilled(prompt), 8)
        assert list(output.outputs[0].token_ids) == reference_tokens(model, prompt)
        return output.num_cached_tokens

    prefill, decode = start("kv_producer", there), start("kv_consumer", here)
    prompt = list(range(100, 200))
    assert loaded(old) == 96

    before_the_update = prefilled(prompt)
    pool.publish(case, new.state_dict())
    decode.collective_rpc("reload_weights")
    assert loaded(new, before_the_update) == 0
    assert loaded(new) == 0
    prefill.collective_rpc("reload_weights")
    assert loaded(new) == 96

    prefill.collective_rpc(nudge)
    assert loaded(new) == 0
    decode.collective_rpc(nudge)
    assert loaded(new) == 96


@contextlib.contextmanager
def running(*command):
    with subprocess.Popen([sys.executable, *map(str, command)]) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        each.kill()


def wait_for(process, port):
    while process.poll() is None:
        with contextlib.suppress(requests.ConnectionError):
            return requests.get(f"http://127.0.0.1:{port}/health")
        time.sleep(0.2)
    pytest.fail(f"{process.args} ended")


@pytest.mark.parametrize(
    ("kind", "there"),
    [
        ("hybrid", {}),
        ("moe", {"data_parallel_size": 2, "api_server_count": 1}),
    ],
    ids=["hybrid", "data_parallel"],
)
def test_two_servers_answer_through_the_proxy(root, tmp_path, kind, there, monkeypatch):
    monkeypatch.setenv("VLLM_CPU_SIM_MULTI_NUMA", "0")  # Any value lets ranks share a NUMA node.
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    model = build(kind)
    model.save_pretrained(tmp_path)

    def serve(role, port, **settings):
        connector = {
            "kv_connector": "TowlineConnector",
            "kv_connector_module_path": "towline.integrations.vllm",
            "kv_role": role,
        }
        command = ["-m", "vllm.entrypoints.cli.main", "serve", tmp_path, "--skip-tokenizer-init"]
        settings |= {"host": "127.0.0.1", "port": port, "kv_transfer_config": connector}
        for name, value in (ON_STAND_INS | settings).items():
            text = json.dumps(value) if isinstance(value, dict) else value
            command += [f"--{name.replace('_', '-')}", *([] if value is True else [text])]
        return running(*command)

    def ask(prompt, **settings):
        body = {"prompt": prompt, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
        url = "http://127.0.0.1:8000/v1/completions"
        return requests.post(url, json=body | settings, timeout=60)

    def tokens(reply):
        assert reply.ok, reply.text
        return [choice["token_ids"] for choice in reply.json()["choices"]]

    def pulled():
        lines = requests.get("http://127.0.0.1:8200/metrics").text.splitlines()
        counts = [x for x in lines if x.startswith("vllm:external_prefix_cache_hits_total")]
        return sum(float(line.split()[-1]) for line in counts)

    # The tests have a network namespace of their own, so these ports are free.
    with (
        serve("kv_producer", 8100, **there) as prefill,
        serve("kv_consumer", 8200) as decode,
        running(root / "examples/vllm_proxy.py") as proxy,
    ):
        for process, port in [(prefill, 8100), (decode, 8200), (proxy, 8000)]:
            wait_for(process, port)
        assert requests.get("http://127.0.0.1:8000/v1/models").json()["data"]
        first, second, third = (list(range(start, start + 100)) for start in (0, 50, 100))
        forged = {"do_remote_prefill": True, "towline": {}}
        assert tokens(ask(first, kv_transfer_params=forged)) == [reference_tokens(model, first)]
        assert pulled() == 96

        samples = ask(second, n=3, temperature=1, top_k=1)
        assert tokens(samples) == [reference_tokens(model, second)] * 3
        assert pulled() == 2 * 96

        events = [line[6:] for line in ask(third, stream=True).text.splitlines() if "{" in line]
        streamed = [token for x in events for token in json.loads(x)["choices"][0]["token_ids"]]
        assert streamed == reference_tokens(model, third)
        assert pulled() == 3 * 96

        assert tokens(ask([first, third])) == [reference_tokens(model, x) for x in (first, third)]
        assert ask([1] * 1000).status_code == 400

        # Engines that share experts cannot join their fingerprints again.
        call = {"method": "get_supported_tasks"}
        assert requests.post("http://127.0.0.1:8100/collective_rpc", json=call).ok
        assert ask(list(range(150, 250))).status_code == (500 if there else 200)
