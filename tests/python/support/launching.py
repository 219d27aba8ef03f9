import contextlib
import os
import socket
import subprocess
import sys
import sysconfig
import textwrap
import time
from pathlib import Path

import towline

COMMAND = os.environ.get("TOWLINE_TEST_COMMAND", Path(sysconfig.get_path("scripts"), "towline"))


def free_ports(count):
    with contextlib.ExitStack() as stack:
        unused = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in unused]


def eventually(condition):
    """Polls until the condition is true, and ignores connection errors meanwhile."""
    deadline = time.monotonic() + 60
    while True:
        with contextlib.suppress(towline.ConnectionError):
            if condition():
                return
        assert time.monotonic() < deadline
        time.sleep(0.02)


def logged(caplog, words):
    """Returns the logged messages that have those words, once one has arrived."""
    eventually(lambda: words in caplog.text)
    return [message for message in caplog.messages if words in message]


def run_script(body, *arguments, **environment):
    """Runs a script in a process of its own. The script must succeed."""
    command = [sys.executable, "-c", textwrap.dedent(body), *map(str, arguments)]
    done = subprocess.run(
        command, env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def torchrun(*arguments, ranks=3, timeout=300):
    """Runs the ranks, which must all succeed, and returns what they printed."""
    [port] = free_ports(1)
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={port}", *arguments]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
