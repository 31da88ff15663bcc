"""moto's S3 server on loopback. Import both fixtures, `s3_server` and `bucket`, to use either."""

import threading
import uuid

import pytest

from raylora.local_only import keep_local


class S3Server:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import WSGIRequestHandler, make_server

        class Quiet(WSGIRequestHandler):
            def log(self, *args):
                pass

        self._moto = create_backend_app("s3")
        self.requests = []
        self.authorizations = []
        # Called with (method, path) before each request. It may return (status, S3 error code).
        self.intercept = lambda method, path: None
        self._server = make_server("127.0.0.1", 0, self._app, threaded=True, request_handler=Quiet)
        self.address = f"127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def _app(self, environ, start_response):
        request = (environ["REQUEST_METHOD"], environ["PATH_INFO"])
        self.requests.append(request)
        self.authorizations.append(environ.get("HTTP_AUTHORIZATION"))
        if fault := self.intercept(*request):
            status, code = fault
            start_response(f"{status} {code}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        return self._moto(environ, start_response)

    def stop(self):
        self._server.shutdown()
        self._server.server_close()


class Bucket:
    def __init__(self, server):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        self.server = server
        self.name = f"bucket-{uuid.uuid4().hex[:8]}"
        self._backend = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        self._backend.create_bucket(self.name, "us-east-1")

    def uri(self, path=""):
        options = f"endpoint_override={self.server.address}&scheme=http&region=us-east-1"
        return f"s3://{self.name}/{path}?{options}"

    def put(self, folder, contents, public=False):
        from moto.s3.models import get_canned_acl

        for path, content in contents.items():
            key = self._backend.put_object(self.name, f"{folder}/{path}".lstrip("/"), content)
            if public:
                key.set_acl(get_canned_acl("public-read"))
        return self.uri(folder)

    def downloads(self, suffix):
        gets = (path for method, path in self.server.requests if method == "GET")
        return sum(path.startswith(f"/{self.name}/") and path.endswith(suffix) for path in gets)


@pytest.fixture(scope="module")
def s3_server():
    keep_local()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ACCESS_KEY_ID", "testing")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "testing")
        server = S3Server()
        yield server
        server.stop()


@pytest.fixture
def bucket(s3_server):
    yield Bucket(s3_server)
    s3_server.intercept = lambda method, path: None
