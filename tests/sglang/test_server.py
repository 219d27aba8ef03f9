"""Runs SGLang's own server from a pool, and compares its tokens with transformers'."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from pathlib import Path

import faults
import pytest
import sglang
import tokenizers
import torch
import transformers
from launching import eventually, free_ports

import towline

ROOT = Path(__file__).parents[2]
for variable in [each for each in os.environ if each.startswith("TOWLINE_")]:
    del os.environ[variable]
os.environ["TOWLINE_TOKEN"] = "test"
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer test"}
PROMPT = [5, 17, 99, 3, 250, 41, 8]
SHAPE = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # This makes the output depend on the whole prompt.
    "eos_token_id": None,
}


def llama(seed):
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE)).eval()


def reference(model):
    made = model.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)
    return made[0, len(PROMPT) :].tolist()


def save(model, folder):
    model.save_pretrained(folder)
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{i}": i for i in range(256)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    folder = save(llama(0), tmp_path_factory.mktemp("llama"))
    command = [ROOT / ".venv/bin/towline", "serve", f"llama={folder}", "--listen", "127.0.0.1:0"]
    environment = {**os.environ, "XDG_STATE_HOME": str(tmp_path_factory.mktemp("node"))}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as node:
        yield node.stdout.readline().split()[-1]
        node.kill()


@pytest.fixture(scope="module")
def pool(address):
    with towline.Pool(address) as client:
        yield client


class Server:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def call(self, path, **body):
        data = json.dumps(body).encode() if body else None
        request = urllib.request.Request(self.url + path, data, HEADERS)
        try:
            return json.load(urllib.request.urlopen(request, timeout=200))
        except urllib.error.HTTPError as error:
            return json.load(error)

    def flush(self):
        request = urllib.request.Request(f"{self.url}/flush_cache?timeout=60", headers=HEADERS)
        urllib.request.urlopen(request).close()

    def generate(self):
        text, greedy = " ".join(f"w{i}" for i in PROMPT), {"temperature": 0, "max_new_tokens": 12}
        return self.call("/generate", text=text, sampling_params=greedy)

    def tokens(self):
        return self.generate()["output_ids"]

    def update(self, path):
        return self.call("/update_weights_from_disk", model_path=path)


@contextlib.contextmanager
def launched(model, *flags):
    [port] = free_ports(1)
    command = [Path(sys.executable).with_name("sglang"), "serve", "--model-path", model, *flags]
    command += [f"--port={port}", "--device=cpu", "--dtype=float32", "--max-total-tokens=1024"]
    command += [
        "--attention-backend=torch_native",
        "--grammar-backend=none",
        "--admin-api-key=test",
    ]
    command += ["--disable-overlap-schedule", "--skip-server-warmup", "--sleep-on-idle"]
    scratch = tempfile.TemporaryDirectory()  # A server that is killed leaves its files.
    environment = {**os.environ, "SGLANG_CPU_OMP_THREADS_BIND": "0|0", "TMPDIR": scratch.name}
    with scratch, subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            server = Server(port)
            while True:
                assert process.poll() is None
                with contextlib.suppress(urllib.error.URLError):
                    server.call("/v1/models")
                    break
                time.sleep(0.5)
            yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def server(address, pool):
    # The newest version is a trainer's, so the configuration comes from the one before it.
    pool.publish("llama", llama(1).state_dict())
    with launched(f"towline://{address}/llama", "--tp-size=2") as started:
        yield started


def refusal(server, path):
    """Returns why an update failed. The server must go on with the weights that it had."""
    before = server.tokens()
    reply = server.update(path)
    assert not reply["success"]
    server.flush()
    assert server.tokens() == before
    return reply["message"]


def test_a_server_starts_from_the_pool_alone(server, address, pool):
    assert server.tokens() == reference(llama(1)) != reference(llama(0))
    # The version that it started with stays pinned, so a failed update can be undone.
    pool.remove("llama", 2)
    pool.publish("partial", {"model.norm.weight": torch.zeros(256)})
    assert "Rolled back" in refusal(server, f"towline://{address}/partial")


def test_each_update_gives_the_trainers_tokens(server, address, pool):
    for seed in (2, 3, 4):
        version = pool.publish("llama", llama(seed).state_dict(), keep=2)
        assert server.update(f"towline://{address}/llama")["success"]
        reply = server.generate()
        assert reply["output_ids"] == reference(llama(seed))
        assert reply["meta_info"]["weight_version"] == str(version)
    assert server.update(f"towline://{address}/llama@{version - 1}")["success"]
    assert server.tokens() == reference(llama(3))
    assert [each["id"] for each in server.call("/v1/models")["data"]] == ["llama"]


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("towline://{}/absent", "absent"),
        ("towline://{}/llama@999", "999"),
        ("towline://{}/llama?version=1", "expected towline://"),
        ("towline://127.0.0.1:1/llama", "127.0.0.1:1"),
    ],
)
def test_a_wrong_path_changes_nothing(server, address, path, words):
    assert words in refusal(server, path.format(address)).partition(": ")[2]


def test_a_version_that_leaves_a_parameter_out_is_refused_unless_that_is_allowed(
    server, address, pool
):
    pool.publish("policy", llama(5).state_dict())
    assert server.update(f"towline://{address}/policy")["success"]
    others, mixed = llama(6).state_dict(), llama(6)
    mixed.lm_head = llama(5).lm_head
    del others["lm_head.weight"]
    pool.publish("policy", others, keep=1)
    assert "'lm_head.weight'" in refusal(server, f"towline://{address}/policy")
    assert server.update(f"towline://{address}/policy?strict=false")["success"]
    assert server.tokens() == reference(mixed)
    assert server.update(f"towline://{address}/llama")["success"]


def test_a_version_that_lacks_a_part_of_a_fused_parameter_is_refused(server, address, pool):
    before, partial = server.tokens(), llama(8).state_dict()
    del partial["model.layers.1.self_attn.k_proj.weight"]
    pool.publish("partial", partial)
    assert "qkv_proj.weight' (keys)" in refusal(server, f"towline://{address}/partial")
    assert server.tokens() == before


def test_all_ranks_undo_an_update_that_fails_on_one(server, address, pool):
    pool.publish(faults.NAME, llama(7).state_dict())
    assert "rank 1 failed: the link broke" in refusal(server, f"towline://{address}/{faults.NAME}")


def test_an_update_from_a_folder_releases_the_pools_versions(server, address, pool, tmp_path):
    assert server.update(save(llama(8), tmp_path))["success"]
    assert server.tokens() == reference(llama(8))
    pool.publish("partial", {"model.norm.weight": torch.zeros(256)})
    assert "Rolled back" in refusal(server, f"towline://{address}/partial")
    # The engine now holds no version, so the node can free them all.
    for name in {each.name for each in pool.list()}:
        pool.remove(name)
    eventually(lambda: pool.nodes()[0].used == 0)


def experts(seed):
    torch.manual_seed(seed)
    config = transformers.Qwen3MoeConfig(
        **SHAPE, head_dim=64, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32
    )
    return transformers.Qwen3MoeForCausalLM(config).eval()


def test_experts_start_without_weights_and_are_updated(address, pool, tmp_path):
    with launched(save(experts(0), tmp_path / "0"), "--load-format=dummy") as server:
        pool.publish("experts", towline.load(save(experts(1), tmp_path / "1")))
        assert server.update(f"towline://{address}/experts")["success"]
        assert server.tokens() == reference(experts(1))
        # SGLang would skip the packed experts of transformers' modules.
        pool.publish("experts", experts(2).state_dict())
        assert ".experts." in refusal(server, f"towline://{address}/experts")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"nnodes": 2}, towline.InvalidArgumentError, "add @VERSION"),
        ({}, towline.NotFoundError, "has a configuration"),
    ],
)
def test_a_start_that_cannot_work_is_refused(address, pool, options, error, words):
    pool.publish("bare", {"w": torch.ones(2)})
    with pytest.raises(error, match=words):
        sglang.Engine(model_path=f"towline://{address}/bare", device="cpu", **options)
