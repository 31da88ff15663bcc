"""A stand-in for the Hub on loopback, with the routes that list and download, and its fixture."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from raylora.adapters.sources.hub_client import tree_at

_INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/revision/(?P<revision>[^/]+))?")
_TREE = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)/tree/(?P<revision>[^/]+)")
_PAGE = 1000
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")


class HubServer:
    def __init__(self):
        self.requests = []
        # The seconds of each pause that the client made between attempts. None is really waited.
        self.pauses = []
        # Called with (method, path) before each request. It may return (status, headers, body).
        self.intercept = lambda method, path: None
        # A mirror's 404 for a file has none of the Hub's headers.
        self.is_mirror = False
        self._revisions = {}
        self._commits = {}
        self._large_files = {}
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                request = (self.command, urlsplit(self.path).path)
                hub.requests.append(request)
                status, headers, body = hub.intercept(*request) or hub._answer(self.path)
                self.send_response(status)
                for name, value in {"Content-Length": len(body), **headers}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                if self.command == "GET":
                    self.wfile.write(body)

            do_HEAD = do_GET

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        # A client that times out hangs up, which is no fault of this server's.
        self._server.handle_error = lambda *_: None
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        # The Hub keeps large files on another host, which its client tells apart by name.
        self.large_files_endpoint = f"http://localhost:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repo, contents, branch="main"):
        commit = hashlib.sha1(repr((repo, contents)).encode()).hexdigest()
        self._commits[commit] = contents
        self._revisions.setdefault(repo, {}).update({branch: commit, commit: commit})
        return commit

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, target):
        url, query = urlsplit(target).path, parse_qs(urlsplit(target).query)
        if url in self._large_files:
            return 200, {}, self._large_files[url]
        route = (_TREE.fullmatch(url) or _INFO.fullmatch(url) or _FILE.fullmatch(url)).groupdict()
        if route["repo"] not in self._revisions:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self._revisions[route["repo"]].get(unquote(route["revision"] or "main"))
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        contents = self._commits[commit]
        if _TREE.fullmatch(url):
            start = int(query.get("cursor", [0])[0])
            page = [_entry(*file) for file in list(contents.items())[start : start + _PAGE]]
            link = {"Link": f'<{self.endpoint}{url}?cursor={start + _PAGE}>; rel="next"'}
            return 200, link if start + _PAGE < len(contents) else {}, json.dumps(page).encode()
        if "path" not in route:
            return 200, {}, json.dumps({"id": route["repo"], "sha": commit}).encode()
        path, headers = unquote(route["path"]), {"X-Repo-Commit": commit}
        if path not in contents:
            return 404, {} if self.is_mirror else {**headers, "X-Error-Code": "EntryNotFound"}, b""
        entry = _entry(path, contents[path])
        if "lfs" in entry:
            stored_at = f"/lfs/{entry['lfs']['oid']}"
            self._large_files[stored_at] = contents[path]
            headers["X-Linked-Etag"] = f'"{entry["lfs"]["oid"]}"'
            headers["X-Linked-Size"] = str(entry["size"])
            return 302, {**headers, "Location": self.large_files_endpoint + stored_at}, b""
        return 200, {**headers, "ETag": f'"{entry["oid"]}"'}, contents[path]


def _entry(path, content):
    size = len(content)
    entry = {"type": "file", "path": path, "size": size, "oid": hashlib.sha1(content).hexdigest()}
    if path.endswith((".safetensors", ".bin")):
        sha256 = hashlib.sha256(content).hexdigest()
        entry["lfs"] = {"oid": sha256, "size": size, "pointerSize": 130}
    return entry


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = HubServer()

    def stay_on_loopback(request):
        own = f"{server.endpoint}/", f"{server.large_files_endpoint}/"
        assert str(request.url).startswith(own)

    def client():
        made = _http.default_client_factory()
        made.event_hooks["request"].append(stay_on_loopback)
        return made

    _http.set_client_factory(client)
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=server.pauses.append))
    # What HF_ENDPOINT sets, had it been set before huggingface_hub was imported.
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.endpoint)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    tree_at.cache_clear()
    yield server
    _http.set_client_factory(_http.default_client_factory)
    server.stop()
