"""Runs the lines that the docs give: `vllm serve` with no files of its own, updated over HTTP."""

import contextlib
import json
import os
import subprocess
import sys
import time

import psutil
import requests
from tiny_models import ON_STAND_INS, build, reference_tokens
from vllm.distributed import weight_transfer

from towline.integrations.vllm import TowlineTrainerInitInfo
from towline.integrations.vllm.__main__ import main

PORT = 8471  # The tests have a network namespace to themselves.
URL = f"http://127.0.0.1:{PORT}"
PROMPT = list(range(3, 80))


@contextlib.contextmanager
def serving(path, *flags, **environment):
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", path, *flags]
    command += ["--host", "127.0.0.1", "--port", str(PORT), "--skip-tokenizer-init"]
    for name, value in ON_STAND_INS.items():
        command.append(f"--{name.replace('_', '-')}")
        if value is not True:
            command.append(value if isinstance(value, str) else json.dumps(value))
    with psutil.Popen(command, env=os.environ | environment) as server:
        try:
            while True:
                assert server.poll() is None
                with contextlib.suppress(requests.ConnectionError):
                    if requests.get(f"{URL}/health").ok:
                        break
                time.sleep(0.5)
            yield
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*server.children(recursive=True), server]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def tokens_of(rank):
    request = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    headers = {"X-data-parallel-rank": str(rank)}
    response = requests.post(f"{URL}/v1/completions", json=request, headers=headers)
    assert response.ok, response.text
    return response.json()["choices"][0]["token_ids"]


def test_a_server_loads_from_a_pool_and_is_updated(root, pool, address, tmp_path):
    model = build("moe")
    model.save_pretrained(tmp_path / "saved")
    push = [root / ".venv/bin/towline", "push", "served", tmp_path / "saved", "--pool", address]
    subprocess.run(push, check=True)
    main(["served", str(tmp_path / "link"), "--pool", address])
    flags = ["--load-format", "towline", "--weight-transfer-config", '{"backend": "towline"}']
    flags += ["--data-parallel-size", "2", "--api-server-count", "1"]
    environment = {"VLLM_SERVER_DEV_MODE": "1", "TOWLINE_TOKEN": pool.reader_token()}
    environment["VLLM_CPU_SIM_MULTI_NUMA"] = "0"  # Any value lets the ranks share a NUMA node.
    with serving(str(tmp_path / "link"), *flags, **environment):
        assert tokens_of(0) == tokens_of(1) == reference_tokens(model, PROMPT)
        model = build("moe", seed=1)
        trainer = weight_transfer.WeightTransferTrainerFactory.trainer_init(
            TowlineTrainerInitInfo(pool=address, name="served-policy", rank=0),
            client=weight_transfer.HTTPVLLMWeightSyncClient(URL),
            source=weight_transfer.ModuleSource(model),
        )
        trainer.publish()
        requests.post(f"{URL}/pause").raise_for_status()
        trainer.update_workers()
        requests.post(f"{URL}/resume").raise_for_status()
        trainer.shutdown()
        assert tokens_of(0) == tokens_of(1) == reference_tokens(model, PROMPT)
