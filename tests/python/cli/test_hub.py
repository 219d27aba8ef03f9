"""Tests hub ids as checkpoints, through the real `hf` command."""

import hashlib
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
import urllib.parse
from pathlib import Path

import diffusers
import huggingface_hub
import pytest
import torch
import transformers
from launching import COMMAND
from tensors import assert_same

COMMIT = "c" * 40


class Hub(http.server.ThreadingHTTPServer):
    """Serves a folder on loopback as the repository owner/name, and notes what is fetched."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.folder, self.fetched = folder, set()
        self.asked, self.answering = threading.Event(), threading.Event()
        self.answering.set()


class HubRequest(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.asked.set()
        hub.answering.wait()
        path = urllib.parse.unquote(urllib.parse.urlsplit(self.path).path)
        files = {str(f.relative_to(hub.folder)): f for f in hub.folder.rglob("*") if f.is_file()}
        name = path.split("/", 5)[-1]
        if path.startswith("/api/models/owner/name/tree/"):
            tree = [
                {"type": "file", "path": name, "size": file.stat().st_size, "oid": digest(file)}
                for name, file in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif path.startswith("/api/models/owner/name"):
            siblings = [{"rfilename": name} for name in files]
            info = {"id": "owner/name", "sha": COMMIT, "siblings": siblings}
            self.answer(200, json.dumps(info).encode())
        elif path.startswith("/owner/name/resolve/") and name in files:
            if self.command == "GET":
                hub.fetched.add(name)
            self.answer(200, files[name].read_bytes(), ETag=f'"{digest(files[name])}"')
        else:
            self.answer(404, b"", **{"X-Error-Code": "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, **headers):
        self.send_response(status)
        for key, value in {"X-Repo-Commit": COMMIT, "Content-Length": len(body), **headers}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(file):
    return hashlib.sha1(file.read_bytes()).hexdigest()


@pytest.fixture
def installed(tmp_path):
    """Puts the command in a folder that also has `hf`, as a virtual environment does."""
    (folder := tmp_path / "bin").mkdir()
    (folder / "towline").symlink_to(COMMAND)
    (folder / "hf").symlink_to(Path(sys.executable).with_name("hf"))
    return folder / "towline"


@pytest.fixture
def run(installed, node, tmp_path):
    def run(*arguments, **environment):
        return subprocess.run(
            [installed, *arguments, "--pool", node.address],
            env={**os.environ, "PATH": str(tmp_path / "nothing"), **environment},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )

    return run


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "repository").mkdir()
    with Hub(tmp_path / "repository") as server:
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_DISABLE_UPDATE_CHECK", "1")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.answering.set()
        server.shutdown()


def test_a_component_fetches_only_what_it_needs(hub, run, tmp_path):
    vae = diffusers.AutoencoderKL(block_out_channels=(32,), norm_num_groups=8)
    vae.save_pretrained(hub.folder / "vae")
    vae.save_pretrained(hub.folder / "vae", safe_serialization=False)
    vae.save_pretrained(hub.folder / "vae_old")
    vae.half().save_pretrained(hub.folder / "vae", variant="fp16", max_shard_size="200KB")
    for name in ("model_index.json", "vae/modeling_vae.py"):
        (hub.folder / name).write_text("{}")

    assert "'owner/name' is a pipeline" in run("push", "m", "owner/name").stderr
    assert "no folder 'owner/name/unet'" in run("push", "m", "owner/name/unet").stderr
    assert hub.fetched == set()
    for environment in ({}, {"HF_HUB_OFFLINE": "1"}):
        result = run("push", "m", "owner/name/vae/", "--variant", "fp16", **environment)
        assert (result.returncode, result.stderr) == (0, "")
    halves = {f"vae/{file.name}" for file in hub.folder.glob("vae/*fp16*")}
    assert len(halves) > 2
    assert hub.fetched == {"vae/config.json", *halves}
    assert run("pull", "m", "-o", "out").returncode == 0
    pulled = diffusers.AutoencoderKL.from_pretrained(tmp_path / "out", dtype=torch.float16)
    assert_same(pulled.state_dict(), vae.state_dict())


def test_a_path_that_is_nowhere_says_where_it_was_looked_for(hub, run, installed, tmp_path):
    (tmp_path / "models").mkdir()
    for path, cause in [
        ("lama", "no file or folder 'lama' (a hub id is written OWNER/NAME)"),
        ("models/lama", "cannot open 'models/lama': No such file"),
        ("./owner/name", "cannot open './owner/name': No such file"),
        ("out/model.safetensors", "cannot open 'out/model.safetensors': No such file"),
        ("owner/$(id)", "cannot open 'owner/$(id)': No such file"),
    ]:
        assert cause in run("push", "m", path).stderr
    assert not hub.asked.is_set()

    [line] = run("push", "m", "modles/llama").stderr.splitlines()
    assert "no folder 'modles/llama' here, and `hf download` could not fetch it" in line
    installed.with_name("hf").unlink()
    assert "`pip install huggingface_hub`" in run("push", "m", "owner/name").stderr


def test_a_signal_ends_the_download_too(hub, installed):
    hub.answering.clear()
    with subprocess.Popen([installed, "serve", "m=owner/name", "--listen", "127.0.0.1:0"]) as serve:
        assert hub.asked.wait(60)
        [child] = Path(f"/proc/{serve.pid}/task/{serve.pid}/children").read_text().split()
        serve.terminate()
        assert serve.wait(60) == -signal.SIGTERM
    assert not Path("/proc", child).exists()


def test_a_real_model_answers_as_it_does_from_the_hub(run, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        huggingface_hub.model_info(name, timeout=10)
    except Exception as error:
        if "TOWLINE_TEST_STRICT" in os.environ:
            raise
        pytest.skip(f"the hub cannot be reached: {error}")
    for arguments in (["push", "m", name], ["pull", "m", "-o", "out"]):
        result = run(*arguments)
        assert result.returncode == 0, result.stderr

    def answer(source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        chat = [{"role": "user", "content": "Say hi."}]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        said = tokenizer.decode(model.generate(**prompt, max_new_tokens=4)[0])
        return said, model.generation_config.to_dict(), model.state_dict()

    *ours, our_weights = answer(tmp_path / "out")
    *theirs, their_weights = answer(name)
    assert ours == theirs
    assert_same(our_weights, their_weights)
