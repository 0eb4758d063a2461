"""Servers on this machine that stand in for those from which weights are downloaded."""

import hashlib
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        status, headers, body = self.server.answer(self.path)
        with suppress(ConnectionError):
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    do_HEAD = do_CONNECT = do_GET

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """Notes the path of each request, and replies with `answer(path)`: a status, headers and a body."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.requests = f"http://127.0.0.1:{self.server_port}", []
        self.answer = lambda path: (404, {}, b"")
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class LocalHub:
    """Serves the folders in `models` by name, with the Hugging Face hub's headers and errors."""

    def __init__(self, server):
        self.models, self.gated, self.requests = {}, set(), server.requests
        server.answer = self._answer

    def _answer(self, path):
        name, _, file = path[1:].partition("/resolve/")
        commit = {"X-Repo-Commit": "a" * 40}
        if name in self.gated:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        if name not in self.models:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        if not (stored := self.models[name] / file.partition("/")[2]).is_file():
            return 404, {"X-Error-Code": "EntryNotFound", **commit}, b""
        body = stored.read_bytes()
        return 200, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', **commit}, body
