"""Builds hosts in network namespaces, on one switch. The caller needs a namespace of its own."""

import contextlib
import ctypes
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from pathlib import Path

import setting

COMMAND = Path(sysconfig.get_path("scripts"), "towline")


def _run(line: str, prefix: Sequence[str] = ()) -> None:
    subprocess.run([*prefix, *line.split()], check=True)


@contextlib.contextmanager
def started(command: Sequence[str | Path]) -> Iterator[tuple["subprocess.Popen[str]", str]]:
    """Starts a process. Yields it and its first line's last word, which is a node's address."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as one:
        assert one.stdout is not None
        try:
            yield one, one.stdout.readline().split()[-1]
        finally:
            one.kill()


class Host:
    def __init__(self, number: int, process: int) -> None:
        self.ip = f"10.77.0.{number}"
        self._port = f"port{number}"
        self._namespace = f"/proc/{process}/ns/net"
        self.prefix = ["nsenter", f"--net={self._namespace}"]
        _run(f"ip link add {self._port} type veth peer name eth0 netns {process}")
        _run(f"ip link set {self._port} master switch up")
        for line in (f"address add {self.ip}/24 dev eth0", "link set eth0 up", "link set lo up"):
            _run(f"ip {line}", self.prefix)

    def limit(self, megabits: int) -> None:
        """Limits the host's rate in each direction."""
        shape = f"root tbf rate {megabits}mbit burst 128kb latency 20ms"
        _run(f"tc qdisc replace dev {self._port} {shape}")
        _run(f"tc qdisc replace dev eth0 {shape}", self.prefix)

    def plug(self, plugged: bool) -> None:
        _run(f"ip link set {self._port} {'up' if plugged else 'down'}")

    def enter(self) -> None:
        """Moves this thread into the host's namespace."""
        with open(self._namespace) as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0) != 0:
                raise OSError(ctypes.get_errno(), "setns failed")


class Network(contextlib.ExitStack):
    """A switch with hosts. This process is on the switch itself, with no limit on its rate."""

    ip = "10.77.0.254"

    def __init__(self) -> None:
        super().__init__()
        assert setting.is_isolated()
        self._hosts = 0
        # The bridge gets its own address. Otherwise it would take a port's, and change as ports are
        # added.
        _run("ip link add switch address 02:00:00:00:00:01 type bridge")
        _run(f"ip address add {self.ip}/24 dev switch")
        _run("ip link set switch up")

    def add_host(self, megabits: int) -> Host:
        keeper, _ = self.enter_context(started(["unshare", "--net", "sh", "-c", "echo up; read _"]))
        self._hosts += 1
        host = Host(self._hosts, keeper.pid)
        host.limit(megabits)
        return host

    def serve(self, host: Host, *arguments: str) -> tuple["subprocess.Popen[str]", str]:
        """Starts a pool node on the host. The node keeps nothing on disk."""
        command = [*host.prefix, str(COMMAND), "serve", "--listen", host.ip, *arguments]
        command += ["--data-dir", "none"]
        return self.enter_context(started(command))
