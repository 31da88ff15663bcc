"""A stand-in for the Hub on loopback: the two routes that listing and downloading use."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_INFO = re.compile(r"/api/models/(?P<repo>[^/]+/[^/]+)(?:/revision/(?P<revision>[^/]+))?")
_FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")


class HubServer:
    def __init__(self):
        self.requests = []
        # Called with (method, path) before each request. It may return (status, headers, body).
        self.intercept = lambda method, path: None
        self._revisions = {}
        self._commits = {}
        self._large_files = {}
        hub = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                request = (self.command, urlsplit(self.path).path)
                hub.requests.append(request)
                status, headers, body = hub.intercept(*request) or hub._answer(request[1])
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

    def _answer(self, url):
        if url in self._large_files:
            return 200, {}, self._large_files[url]
        route = (_INFO.fullmatch(url) or _FILE.fullmatch(url)).groupdict()
        if route["repo"] not in self._revisions:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        commit = self._revisions[route["repo"]].get(unquote(route["revision"] or "main"))
        if commit is None:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        contents = self._commits[commit]
        if "path" not in route:
            siblings = [_sibling(path, content) for path, content in contents.items()]
            info = {"id": route["repo"], "sha": commit, "siblings": siblings}
            return 200, {"Content-Type": "application/json"}, json.dumps(info).encode()
        path, headers = unquote(route["path"]), {"X-Repo-Commit": commit}
        if path not in contents:
            return 404, {**headers, "X-Error-Code": "EntryNotFound"}, b""
        sibling = _sibling(path, contents[path])
        if "lfs" in sibling:
            stored_at = f"/lfs/{sibling['lfs']['sha256']}"
            self._large_files[stored_at] = contents[path]
            headers["X-Linked-Etag"] = f'"{sibling["lfs"]["sha256"]}"'
            headers["X-Linked-Size"] = str(sibling["size"])
            return 302, {**headers, "Location": self.large_files_endpoint + stored_at}, b""
        return 200, {**headers, "ETag": f'"{sibling["blobId"]}"'}, contents[path]


def _sibling(path, content):
    sibling = {"rfilename": path, "size": len(content), "blobId": hashlib.sha1(content).hexdigest()}
    if path.endswith((".safetensors", ".bin")):
        sha256 = hashlib.sha256(content).hexdigest()
        sibling["lfs"] = {"sha256": sha256, "size": len(content), "pointerSize": 130}
    return sibling
