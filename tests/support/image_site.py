"""A web server on loopback for rows' image URLs, which records what it is asked for."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, urlsplit


class _Handler(BaseHTTPRequestHandler):
    """The query gives the answer's status and headers."""

    def do_GET(self):
        self.server.asked.append(self.path)
        url = urlsplit(self.path)
        headers = dict(parse_qsl(url.query))
        if url.path == "/loop":
            headers["location"] = "/loop"
        self.send_response(int(headers.pop("status", 302 if "location" in headers else 200)))
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(self.server.data)
            while url.path == "/endless":
                self.wfile.write(self.server.data)
            if url.path == "/stalled":
                self.rfile.read()

    def log_message(self, *_):
        pass


@contextmanager
def image_site(data):
    """Every path has `data`. `alias` is the same server under another host name."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.data, server.asked = data, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.alias = f"http://localhost:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def redirect(start, to):
    return f"{start}/go?location={quote(to, safe='')}"
