"""Real servers on loopback, and the real `openai` client."""

import json
import threading
import time
from contextlib import contextmanager
from socket import create_connection, create_server

import httpx2
import openai
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from raylora.server.app import create_app
from raylora.server.catalog import Catalog
from raylora.server.service import Service
from raylora.server.settings import ServerSettings


class Server:
    def __init__(self, url, key=None, service=None):
        self.url, self.service = url, service
        self.http = httpx2.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{url}/v1", api_key=key or "none", max_retries=0, http_client=self.http
        )
        if key:
            self.http.headers["authorization"] = f"Bearer {key}"

    def post(self, route, status=200, **body):
        response = self.http.post(route, json=body)
        assert response.status_code == status, response.text
        return response.json() if "json" in response.headers["content-type"] else response.text

    def refusal(self, route, status, **body):
        """The message of an error in OpenAI's shape."""
        error = self.post(route, status, **body)["error"]
        assert error.keys() == {"message", "type", "param", "code"}
        return error["message"]

    def chunks(self, route, **body):
        *events, done = self.post(route, stream=True, **body).removesuffix("\n\n").split("\n\n")
        assert done == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    @contextmanager
    def begun(self, route, declared=None, **body):
        """A connection on which a request has been sent, and no answer read."""
        data = json.dumps(body)
        head = f"content-type: application/json\r\ncontent-length: {declared or len(data)}"
        with create_connection((self.http.base_url.host, self.http.base_url.port)) as connection:
            connection.sendall(f"POST {route} HTTP/1.1\r\nhost: x\r\n{head}\r\n\r\n{data}".encode())
            yield connection

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    def wait_for(self, name, value, **labels):
        deadline = time.monotonic() + 60
        while sum(found := self.metric(name, **labels)) != value:
            assert time.monotonic() < deadline, f"{name} is {found}, not {value}"
            time.sleep(0.01)


@contextmanager
def served(model, service=None, **given):
    """On a thread of this process. With a `service`, it shares that one's engine."""
    settings = ServerSettings(model, **{"served_model_name": "base"} | given)
    backend = service or Service(settings)
    app = create_app(settings, Catalog(settings), backend)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", ws="none"))
    with create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        client = Server(url, given.get("api_key"), backend)
        try:
            yield client
        finally:
            client.http.close()
            server.should_exit = True
            thread.join()
            if service is None:
                backend.llm.shutdown()
