import copy
import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

import pytest
from launching import COMMAND, eventually, free_ports

import towline


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "full: runs only with --full")
    for name in [name for name in os.environ if name.startswith("TOWLINE_")]:
        if not name.startswith("TOWLINE_TEST_"):
            del os.environ[name]
    # A background job would otherwise ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The scripts that tests run in other processes import the same helpers.
    folders = [str(Path(__file__).parent / "support"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    os.environ["TOWLINE_TOKEN"] = "test"
    os.environ["TOWLINE_BACKEND"] = os.environ.get("TOWLINE_TEST_BACKEND", "auto")


def pytest_runtest_setup(item):
    if item.get_closest_marker("full") and not item.config.getoption("--full"):
        pytest.skip("runs with --full")


@pytest.fixture(autouse=True)
def state_home(tmp_path_factory, monkeypatch):
    """Sets the folder where this test's nodes keep their data by default."""
    folder = tmp_path_factory.getbasetemp() / f"state-{uuid.uuid4().hex}"
    monkeypatch.setenv("XDG_STATE_HOME", str(folder))
    return folder


@pytest.fixture
def over_tcp(monkeypatch):
    """Selects `tcp`, where a frozen owner holds up reads. On `shm`, reads need no owner."""
    monkeypatch.setenv("TOWLINE_BACKEND", "tcp")


class Node:
    """A `towline` process that listens."""

    def __init__(self, *arguments, listen="127.0.0.1:0", verb="serve", **options):
        command = [COMMAND, verb, *arguments, "--listen", listen]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)
        ready = self.process.stdout.readline()
        assert ready.startswith("listening on ")
        self.address = ready.split()[-1]

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def stop(self, how=signal.SIGTERM):
        """Signals the process, and returns its exit status."""
        self.process.send_signal(how)
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


@pytest.fixture
def start_node():
    started = []

    def start(*arguments, **options):
        started.append(Node(*arguments, **options))
        return started[-1]

    yield start
    for node in started:
        node.kill()


@pytest.fixture
def node(start_node):
    return start_node()


@pytest.fixture
def pool(node):
    with towline.Pool(node.address) as client:
        yield client


@pytest.fixture
def start_etcd(tmp_path):
    """Starts a real etcd of that many members, and gives their processes and the pool's address."""
    if not shutil.which("etcd") and "TOWLINE_TEST_STRICT" not in os.environ:
        pytest.skip("etcd is not installed")
    processes = []

    def start(members):
        ports = free_ports(2 * members)
        clients = [f"127.0.0.1:{port}" for port in ports[:members]]
        peers = [f"http://127.0.0.1:{port}" for port in ports[members:]]
        cluster = ",".join(f"{number}={peer}" for number, peer in enumerate(peers))
        for number, (client, peer) in enumerate(zip(clients, peers, strict=True)):
            flags = {
                "name": number,
                "data-dir": tmp_path / f"etcd{number}",
                "listen-client-urls": f"http://{client}",
                "advertise-client-urls": f"http://{client}",
                "listen-peer-urls": peer,
                "initial-advertise-peer-urls": peer,
                "initial-cluster": cluster,
            }
            command = ["etcd", *(f"--{flag}={value}" for flag, value in flags.items())]
            processes.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        address = f"etcd://{','.join(clients)}/tests"
        eventually(lambda: towline.Pool(address))
        return processes, address

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def command():
    def run(*arguments, **environment):
        return subprocess.run(
            [COMMAND, *map(str, arguments)],
            env={**os.environ, **environment},
            capture_output=True,
            errors="surrogateescape",
            timeout=60,
        )

    return run


@pytest.fixture
def start_command():
    started = []

    def start(*arguments, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen([COMMAND, *map(str, arguments)], **{**pipes, **options}))
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def root():
    return Path(__file__).parents[2]


@pytest.fixture
def resident():
    """Returns the reference for `model`. The reference is never offloaded."""
    from models import Stack  # That module takes seconds to import, and many tests do without it.

    return Stack().eval()


@pytest.fixture
def model(resident):
    return copy.deepcopy(resident)
