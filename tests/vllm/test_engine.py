"""Tests whole engines, each in processes of its own, on the kernels of `cpu_kernels`."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
import torch
from instance import connector_config
from tiny_models import ON_STAND_INS
from vllm import LLM, SamplingParams


def generate(engine, prompt, params, count):
    extra = {"kv_transfer_params": params}
    sampling = SamplingParams(temperature=0, max_tokens=count, extra_args=extra)
    return engine.generate({"prompt_token_ids": prompt}, sampling, use_tqdm=False)[0]


def test_two_ranks_prefill_for_one_then_die_and_it_reloads(folder, address, pool, llama, request):
    pool.publish("policy", llama.state_dict())

    def start(role, ranks):
        engine = LLM(
            folder,
            skip_tokenizer_init=True,
            tensor_parallel_size=ranks,
            load_format="towline",
            model_loader_extra_config={"pool": address, "name": "policy"},
            kv_transfer_config=connector_config(role, "recompute"),
            **ON_STAND_INS,
        )
        request.addfinalizer(engine.llm_engine.engine_core.shutdown)
        return engine

    def check(model, prompt, params, loaded):
        output = generate(decode, prompt, params, 8)
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=8, do_sample=False)
        assert list(output.outputs[0].token_ids) == expected[0, -8:].tolist()
        assert output.num_cached_tokens == loaded

    def prefilled(prompt):
        params = generate(prefill, prompt, {"do_remote_decode": True}, 1).kv_transfer_params
        del params["remote_prefill_cached_tokens"]  # Decode would report that as its own count.
        return params

    prefill = start("kv_producer", 2)
    [core] = prefill.llm_engine.engine_core.resources.engine_manager.processes
    decode = start("kv_consumer", 1)
    first, second = list(range(3, 80)), list(range(100, 200))
    check(llama, first, prefilled(first), loaded=64)

    params = prefilled(second)
    processes = [*psutil.Process(core.pid).children(), psutil.Process(core.pid)]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=1)
    check(llama, second, params, loaded=0)

    retrained = type(llama)(llama.config).eval()
    pool.publish("policy", retrained.state_dict())
    decode.collective_rpc("reload_weights")
    decode.reset_prefix_cache()
    check(retrained, first, None, loaded=0)


def test_the_example_decodes_gpt2_as_one_engine_does(root, pool, address):
    model = os.environ["TOWLINE_TEST_GPT2"]
    push = [root / ".venv/bin/towline", "push", "gpt2", model, "--pool", address]
    subprocess.run(push, check=True)
    command = [sys.executable, root / "examples/vllm_prefill_decode.py", "--model", model]
    command += ["--pool", address, "--engine", json.dumps(ON_STAND_INS)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "decode pulled 128 of" in done.stdout
    assert "the same tokens as from one engine" in done.stdout
