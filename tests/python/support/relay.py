"""Stands between a node and its clients on `tcp`, and meddles with the tensors' bytes."""

import contextlib
import socket
import threading

# Only a data stream carries this many bytes.
DEEP = 300_000


class Relay:
    def __init__(self, address, *, flip=False, hold=False):
        host, port = address.split(":")
        self._node, self._flip = (host, int(port)), flip
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.reached, self.released = threading.Event(), threading.Event()
        if not hold:
            self.released.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                ends = self._listener.accept()[0], socket.create_connection(self._node)
                self._sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self._forward, args=pair, daemon=True).start()

    def _forward(self, source, sink):
        passed = 0
        with contextlib.suppress(OSError):
            while chunk := bytearray(source.recv(1 << 16)):
                if passed <= DEEP < passed + len(chunk):
                    chunk[DEEP - passed] ^= self._flip
                    self.reached.set()
                    self.released.wait()
                passed += len(chunk)
                sink.sendall(chunk)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.released.set()
        for each in self._sockets:
            with each, contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
