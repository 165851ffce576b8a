"""One device's way to the server, which a test can cut. Each has its own port, and so its own storage."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit


class Network:
    def __init__(self, server):
        self.state = "up"  # Or "down", or "one way", in which requests arrive and replies do not.
        self._target = ("127.0.0.1", urlsplit(server.url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._open = set()
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def set(self, state):
        self.state = state
        if state != "up":
            self._cut(*self._open)

    def close(self):
        self._cut(self._listener, *self._open)
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                browser, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(browser,), daemon=True).start()

    def _serve(self, browser):
        with browser, socket.create_connection(self._target) as server:
            self._open.add(browser)
            for end in (browser, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._pass_on, args=(server, browser, {"up"}), daemon=True)
            replies.start()
            self._pass_on(browser, server, {"up", "one way"})
            replies.join()
            self._open.discard(browser)

    def _pass_on(self, source, target, states):
        with contextlib.suppress(OSError):
            while (data := source.recv(1 << 16)) and self.state in states:
                target.sendall(data)
        self._cut(source, target)

    def _cut(self, *sockets):
        for end in sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
