"""A server on loopback that answers as the Hugging Face Hub does, with one folder as every repository."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub

from numstab_core.files.sources import hub

COMMIT = "a" * 40


class MockHub(ThreadingHTTPServer):
    """Set `failure` to a status code, to "silence" for no answer at all, or to "portal" for a page of HTML."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.failure, self.requests, self.fetched = folder, None, 0, set()
        self.closing = threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def server_close(self):
        self.closing.set()
        self.shutdown()
        super().server_close()

    def stand_in(self, monkeypatch, cache):
        address = f"http://127.0.0.1:{self.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", address)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(hub, "_retry_after", {})

    def files(self):
        return {p.relative_to(self.folder).as_posix(): p.read_bytes() for p in self.folder.rglob("*") if p.is_file()}


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock, path = self.server, unquote(urlparse(self.path).path)
        if not path.startswith("/api/models/") and "/resolve/" not in path:  # the library's own telemetry
            return self._send(b"", 404)
        mock.requests += 1
        if mock.failure == "silence":
            return mock.closing.wait()
        if mock.failure == "portal":
            return self._send(b"<html>Sign in to the wifi</html>")
        if mock.failure:
            return self._send(b"{}", mock.failure)
        files = mock.files()
        if "/resolve/" in path:
            name = path.partition("/resolve/")[2].partition("/")[2]
            mock.fetched.add(name)
            return self._send(files[name])
        if "/tree/" in path:
            listing = [{"type": "file", "path": n, "size": len(c), "oid": _hash(c)} for n, c in files.items()]
            return self._send(json.dumps(listing).encode())
        about = {"id": "org/name", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
        return self._send(json.dumps(about).encode())

    def do_HEAD(self):
        self.do_GET()

    def _send(self, content, status=200):
        self.send_response(status)
        for key, value in {"Content-Length": len(content), "ETag": _hash(content), "X-Repo-Commit": COMMIT}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def _hash(content):
    return hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
