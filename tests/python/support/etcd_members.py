"""Runs real etcd members for tests, and a switch that can cut one off."""

import base64
import contextlib
import http.client
import json
import socket
import ssl
import subprocess
import threading

from launching import eventually, free_ports

PASSWORD = 'a "secret" & more'
FOLDER = "/towline/tests:/"


def coded(key):
    return base64.b64encode(key.encode()).decode()


def span(prefix):
    return {"key": coded(prefix), "range_end": coded(prefix[:-1] + chr(ord(prefix[-1]) + 1))}


class Member:
    """A real etcd process. With `serves`, it speaks TLS with the certificate of that name."""

    def __init__(self, folder, serves=None, **flags):
        client, peer = free_ports(2)
        self.port, self.host, self.name = client, f"127.0.0.1:{client}", str(client)
        self.peer = f"http://127.0.0.1:{peer}"
        self.serves, self.process, self.token = serves, None, None
        url = f"{'https' if serves else 'http'}://{self.host}"
        self.flags = {
            "name": self.name,
            "data_dir": folder / self.name,
            "listen_client_urls": url,
            "advertise_client_urls": url,
            "listen_peer_urls": self.peer,
            "initial_advertise_peer_urls": self.peer,
            "initial_cluster": f"{self.name}={self.peer}",
            "heartbeat_interval": 50,
            "election_timeout": 500,
            "bcrypt_cost": 4,
            **({"cert_file": f"{serves}.crt", "key_file": f"{serves}.key"} if serves else {}),
            **flags,
        }

    def launch(self, **flags):
        self.flags |= flags
        words = [f"--{flag.replace('_', '-')}={value}" for flag, value in self.flags.items()]
        self.process = subprocess.Popen(["etcd", *words], stderr=subprocess.DEVNULL)

    def start(self, **flags):
        self.launch(**flags)
        eventually(lambda: '"health":"true"' in self.get("/health"))
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def restart(self, **flags):
        self.kill()
        self.start(**flags)

    def connect(self):
        if not self.serves:
            return http.client.HTTPConnection(self.host, timeout=30)
        context = ssl.create_default_context(cafile="ca.crt")
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.check_hostname = False
        context.load_cert_chain("both.pem")
        return http.client.HTTPSConnection(self.host, timeout=30, context=context)

    def get(self, path):
        """Returns the member's answer, which is empty while it does not listen."""
        with contextlib.suppress(OSError), contextlib.closing(self.connect()) as connection:
            connection.request("GET", path)
            return connection.getresponse().read().decode()
        return ""

    def post(self, path, /, **request):
        with contextlib.closing(self.connect()) as connection:
            headers = {"Authorization": self.token} if self.token else {}
            connection.request("POST", f"/v3/{path}", json.dumps(request), headers)
            return json.load(connection.getresponse())

    def call(self, path, /, **request):
        answer = self.post(path, **request)
        assert "header" in answer, answer
        return answer

    def metric(self, name, *labels):
        lines = [line for line in self.get("/metrics").splitlines() if line.startswith(name)]
        return sum(float(line.split()[-1]) for line in lines if all(x in line for x in labels))

    def logins(self):
        return self.metric("grpc_server_started_total", '"Authenticate"')

    def renewals(self):
        return self.metric("grpc_server_started_total", '"LeaseKeepAlive"')

    def watchers(self):
        return self.metric("etcd_debugging_mvcc_watcher_total")

    def keys(self, prefix):
        found = self.call("kv/range", **span(prefix)).get("kvs", [])
        return {base64.b64decode(each["key"]).decode(): each.get("lease") for each in found}

    def turn_login_on(self):
        """Sets up the roles that docs/etcd.md describes."""
        pins = [("READWRITE", FOLDER + each) for each in ("pins/", "readers/")]
        roles = {
            "root": [],
            "writer": [("READWRITE", FOLDER)],
            "reader": [("READ", FOLDER), *pins],
            "outsider": [("READWRITE", "/elsewhere/")],
        }
        for name, grants in roles.items():
            self.call("auth/role/add", name=name)
            for kind, prefix in grants:
                self.call("auth/role/grant", name=name, perm={"permType": kind, **span(prefix)})
            self.call("auth/user/add", name=name, password=PASSWORD)
            self.call("auth/user/grant", user=name, role=name)
        self.call("auth/enable")
        self.log_in()

    def log_in(self):
        self.token = None
        self.token = self.call("auth/authenticate", name="root", password=PASSWORD)["token"]

    def address(self, settings=""):
        if self.serves:
            return f"etcd+https://{self.host}/tests?cacert=ca.crt&{settings}"
        return f"etcd://{self.host}/tests?{settings}"


def start_cluster(members):
    cluster = ",".join(f"{member.name}={member.peer}" for member in members)
    for member in members:
        member.launch(initial_cluster=cluster)
    eventually(lambda: all('"health":"true"' in member.get("/health") for member in members))


class Switch:
    """Carries what members send each other, and can cut one of them off."""

    def __init__(self, members):
        self._links, self._listeners, self._is_cut = [], [], lambda member, request: False
        self._lock = threading.Lock()
        for member in members:
            listener = socket.create_server(("127.0.0.1", 0))
            self._listeners.append(listener)
            port = int(member.peer.rpartition(":")[2])
            member.peer = f"http://127.0.0.1:{listener.getsockname()[1]}"
            member.flags["initial_advertise_peer_urls"] = member.peer
            self._spawn(self._accept, listener, member, port)

    def cut_off(self, victim):
        sender = b"X-Server-From: %x" % int(
            victim.call("maintenance/status")["header"]["member_id"]
        )
        with self._lock:
            self._is_cut = lambda member, request: member is victim or sender in request
            for member, request, ends in self._links:
                if self._is_cut(member, request):
                    self._hang_up(ends)

    def close(self):
        self._hang_up(self._listeners + [end for *_, ends in self._links for end in ends])

    @staticmethod
    def _spawn(work, *arguments):
        def run():
            with contextlib.suppress(OSError):
                work(*arguments)

        threading.Thread(target=run, daemon=True).start()

    @staticmethod
    def _hang_up(sockets):
        for each in sockets:
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)

    def _accept(self, listener, member, port):
        while True:
            self._spawn(self._link, listener.accept()[0], member, port)

    def _link(self, near, member, port):
        with near, socket.create_connection(("127.0.0.1", port)) as far:
            request = near.recv(1 << 16, socket.MSG_PEEK)
            with self._lock:
                if self._is_cut(member, request):
                    return
                self._links.append((member, request, (near, far)))
            self._spawn(self._forward, far, near)
            self._forward(near, far)

    @staticmethod
    def _forward(source, sink):
        while chunk := source.recv(1 << 16):
            sink.sendall(chunk)
        sink.shutdown(socket.SHUT_WR)
