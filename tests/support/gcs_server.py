"""A stand-in for Google Cloud Storage on loopback: one bucket, to be listed and read."""

import json
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

_BUCKET = "/storage/v1/b/bucket"


class GcsServer:
    def __init__(self, objects):
        self.objects, self.requests, self.busy = objects, [], False
        self.created = "2025-01-01T00:00:00.001Z"
        gcs = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                url = urlsplit(self.path)
                gcs.requests.append(url.path)
                status, body = gcs._answer(url.path, dict(parse_qsl(url.query)))
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            def log_message(self, *args):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def uri(self, path):
        options = f"endpoint_override=127.0.0.1:{self._server.server_port}&scheme=http"
        return f"gs://anonymous@bucket/{path}?{options}"

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, path, query):
        if self.busy:
            return 503, {"error": {"code": 503, "message": "busy"}}
        if path == _BUCKET:
            return 200, {"name": "bucket"}
        if path == f"{_BUCKET}/o":
            return 200, self._listing(query.get("prefix", ""), "delimiter" in query)
        name = unquote(path.removeprefix(f"{_BUCKET}/o/"))
        if name not in self.objects:
            return 404, {"error": {"code": 404, "message": "No such object"}}
        return 200, self.objects[name] if query.get("alt") == "media" else self._metadata(name)

    def _listing(self, prefix, shallow):
        names = [name for name in sorted(self.objects) if name.startswith(prefix)]
        deeper = [name for name in names if shallow and "/" in name.removeprefix(prefix)]
        return {
            "items": [self._metadata(name) for name in names if name not in deeper],
            "prefixes": sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper}),
        }

    def _metadata(self, name):
        content = self.objects[name]
        version = str(zlib.crc32(content))
        return {
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "etag": version,
            "generation": version,
            "timeCreated": self.created,
        }
