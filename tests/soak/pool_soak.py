"""Injects faults into a pool under publishers and workers, and checks it after each.

usage: pool_soak.py embedded|etcd FAULTS SEED

Each node's data folder is a small file system of its own, which can really fill up.
"""

import contextlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1] / "python/support"))
from launching import COMMAND, free_ports
from pool_model import Follower, Model, Publisher, Trainer, Worker

import towline

PEER_TIMEOUT = 2
# The last node has so little memory that it serves most durable versions from disk.
CAPACITIES = "64MiB", "64MiB", "64MiB", "2MiB"


class Server:
    """A process that can be started again with the same command line."""

    def __init__(self, command, log):
        self.command, self.log = list(map(str, command)), log
        self.start()

    def start(self):
        self.process = subprocess.Popen(
            self.command, stdout=subprocess.PIPE, stderr=self.log, text=True
        )
        if self.command[0] != "etcd":
            assert self.process.stdout.readline().startswith("listening"), "a node did not start"

    def end(self, how):
        self.process.send_signal(how)
        self.process.communicate(timeout=120)
        return self.process.returncode


def patiently(action):
    deadline = time.monotonic() + 90
    while True:
        try:
            return action()
        except (towline.Error, LookupError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


class Soak(contextlib.ExitStack):
    def __init__(self, folder, with_etcd, seed):
        super().__init__()
        self.dice, self.model, self.folder = random.Random(seed), Model(), folder
        self.nodes, self.disks, self.etcd = [], [], None
        self.ports = free_ports(len(CAPACITIES) + 2)
        self.address = f"127.0.0.1:{self.ports[0]}"
        if with_etcd:
            self.start_etcd()
        for index, capacity in enumerate(CAPACITIES):
            self.start_node(index, capacity)
        self.pool = self.connect()
        self.clients = [
            Publisher(self.model, self.connect, seed),
            *(Worker(self.model, self.connect, seed + n) for n in (1, 2)),
            Trainer(self.model, self.connect, seed + 3),
            Follower(self.model, self.connect, seed + 4, 1, torch.float32),
            Follower(self.model, self.connect, seed + 5, 3, torch.float64),
        ]
        for client in self.clients:
            client.start()

    def launch(self, name, command):
        server = Server(command, self.enter_context((self.folder / f"{name}.log").open("a")))
        self.callback(lambda: server.process.kill())
        return server

    def start_etcd(self):
        client, peer = (f"http://127.0.0.1:{port}" for port in self.ports[-2:])
        flags = {
            "data-dir": self.folder / "etcd",
            "initial-cluster": f"default={peer}",
            "election-timeout": 500,
        }
        flags |= dict.fromkeys(["listen-client-urls", "advertise-client-urls"], client)
        flags |= dict.fromkeys(["listen-peer-urls", "initial-advertise-peer-urls"], peer)
        self.etcd = self.launch(
            "etcd", ["etcd", *(f"--{flag}={value}" for flag, value in flags.items())]
        )
        self.address = client.replace("http", "etcd")
        patiently(self.connect)

    def start_node(self, index, capacity):
        disk = self.folder / f"disk{index}"
        disk.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=96m", "tmpfs", disk], check=True)
        self.callback(subprocess.run, ["umount", "--lazy", disk])
        command = [
            COMMAND,
            "serve",
            "--listen",
            f"127.0.0.1:{self.ports[index]}",
            "--data-dir",
            disk / "data",
        ]
        command += ["--capacity", capacity, "--disk-capacity", "64MiB", "--drain-timeout", "0.5"]
        command += [
            "--peer-timeout",
            PEER_TIMEOUT,
            *(["--join", self.address] if self.etcd or index else []),
        ]
        self.nodes.append(self.launch(f"node{index}", command))
        self.disks.append(disk)

    def connect(self):
        return towline.Pool(self.address, peer_timeout=PEER_TIMEOUT)

    def check(self):
        def once():
            if len(self.pool.nodes()) < len(self.nodes):
                raise LookupError("a node has not come back")
            with self.model.lock:
                self.model.check(self.pool)

        patiently(once)
        for client in self.clients:
            if client.failure:
                raise client.failure

    def expect_crash(self):
        """Waits for the repairs that are due, and notes which versions may go in a crash."""

        def once():
            with self.model.lock:
                infos = {(info.name, info.version): info for info in self.pool.list()}
                for name, versions in self.model.acknowledged.items():
                    for number, version in versions.items():
                        info = infos.get((name, number))
                        if info and not version.may_be_lost and info.live_replicas < info.replicas:
                            raise LookupError(f"{info} was not repaired")
                self.model.expect("crash", self.with_two_copies())
                self.model.in_crash = True

        patiently(once)

    def come_back(self, server):
        time.sleep(self.dice.choice([0, 0, 0.2, 1]))
        server.start()
        with self.model.lock:
            self.model.in_crash = False

    def stop(self, index):
        assert self.nodes[index].end(signal.SIGTERM) == 0
        self.come_back(self.nodes[index])

    def kill(self, index):
        self.expect_crash()
        self.nodes[index].end(signal.SIGKILL)
        self.come_back(self.nodes[index])

    def kill_in_mid_write(self, index):
        """Waits for up to a second for a durable publish or a drain to begin a file."""
        self.expect_crash()
        if self.dice.random() < 0.5:
            self.nodes[index].process.terminate()
        shares, deadline = self.disks[index] / "data/shares", time.monotonic() + 1
        while not any(shares.glob("*.part")) and time.monotonic() < deadline:
            time.sleep(0.0005)
        self.nodes[index].end(signal.SIGKILL)
        self.model.counts["files left half written"] += len(list(shares.glob("*.part")))
        self.come_back(self.nodes[index])

    def pause(self, index, server=None):
        process = (server or self.nodes[index]).process
        process.send_signal(signal.SIGSTOP)
        time.sleep(self.dice.choice([0.2, 0.5, 1.5 * PEER_TIMEOUT]))
        process.send_signal(signal.SIGCONT)

    def fill_disk(self, index):
        filler = self.disks[index] / "filler"
        with filler.open("wb", buffering=0) as file, contextlib.suppress(OSError):
            while True:
                file.write(bytes(1 << 20))
        time.sleep(0.5)
        if self.dice.random() < 0.5:
            assert self.nodes[index].end(signal.SIGTERM) == 0
            filler.unlink()
            self.come_back(self.nodes[index])
        filler.unlink(missing_ok=True)

    def damage(self, index):
        """Damages a file. A node must load the file to notice, so the last node is left out."""
        index %= len(self.nodes) - 1
        self.expect_crash()
        with self.model.lock:  # A version that is published now could have its only file here.
            self.model.expect("damage", self.with_two_copies())
            self.nodes[index].end(signal.SIGKILL)
        for path in sorted((self.disks[index] / "data/shares").glob("*.share"))[:2]:
            with path.open("r+b") as file:
                file.seek(self.dice.randrange(path.stat().st_size))
                file.truncate() if self.dice.random() < 0.3 else file.write(b"damage")
            self.model.counts["files damaged"] += 1
        self.come_back(self.nodes[index])
        time.sleep(PEER_TIMEOUT / 2)

    def with_two_copies(self):
        return {
            (info.name, info.version)
            for info in patiently(self.pool.list)
            if info.live_replicas >= 2
        }

    def upset_directory(self, _):
        how = self.dice.choice(["stop", "kill", "pause"])
        if not self.etcd:
            getattr(self, how)(0)
        elif how == "pause":
            self.pause(None, self.etcd)
        else:
            self.etcd.end(signal.SIGTERM if how == "stop" else signal.SIGKILL)
            self.come_back(self.etcd)

    def run(self, count):
        faults = [
            self.stop,
            self.kill,
            self.kill_in_mid_write,
            self.pause,
            self.fill_disk,
            self.damage,
        ]
        faults.append(self.upset_directory)
        for number in range(count):
            fault, index = self.dice.choice(faults), self.dice.randrange(len(self.nodes))
            for server in self.nodes:
                print(f"-- fault {number}: {fault.__name__} {index}", file=server.log, flush=True)
            fault(index)
            self.model.counts[fault.__name__] += 1
            self.check()
            time.sleep(self.dice.random() / 2)

    def check_nothing_is_left(self):
        with self.model.lock:
            for client in self.clients:
                client.ending.set()
                client.pool.close()
        # Python can abort at its exit if a daemon thread is then inside an extension.
        for client in self.clients:
            client.join()
        for name in {info.name for info in self.pool.list()}:
            self.pool.remove(name)

        def once():
            nodes = self.pool.nodes()
            files = [
                path
                for disk in self.disks
                for path in disk.glob("data/shares/*")
                if path.suffix != ".damaged"
            ]
            if files or any(node.used + node.reclaimable + node.disk_used for node in nodes):
                raise LookupError(f"room was not given back: {nodes}, {files}")

        patiently(once)


def main():
    if "POOL_SOAK_MOUNTS" not in os.environ:
        unshare = ["unshare", "--map-root-user", "--mount"]
        if subprocess.run([*unshare, "true"]).returncode != 0:
            sys.exit("it needs a mount namespace")
        os.environ.update(POOL_SOAK_MOUNTS="1", TOWLINE_TOKEN="soak")
        os.execvp(unshare[0], [*unshare, sys.executable, *sys.argv])
    directory, count, seed = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    with (
        tempfile.TemporaryDirectory() as folder,
        Soak(Path(folder), directory == "etcd", seed) as soak,
    ):
        try:
            soak.run(count)
            soak.check_nothing_is_left()
        except Exception:
            for log in sorted(Path(folder).glob("node*.log")):
                print(log.name, *log.read_text().splitlines()[-25:], sep="\n  ")
            raise
        counts = soak.model.counts
    assert counts["publishes"] > count / 2 < counts["reads"], counts
    assert counts["sparse publishes"] > count / 2 < counts["sparse reloads"], counts
    print(f"{count} faults, and nothing promised was lost:", dict(sorted(counts.items())))


if __name__ == "__main__":
    main()
