"""Two replicas behind one router, on a real Ray Serve."""

import socket
import time
from ipaddress import ip_address

import openai
import psutil
import pytest

from raylora.adapters.sources import AdapterSources
from raylora.openai.requests import COMPLETIONS
from tests.support.parity import reference
from tests.support.ray_cluster import one_node
from tests.support.serving import Server
from tests.support.tiny import make_adapter, tiny_model

MODEL = {"max_position_embeddings": 30_000}
IDS, NAMES = [5, 9, 17, 4], "abcd"
ASKED = {"prompt": IDS, "temperature": 0, "max_tokens": 6, "return_token_ids": True}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, name in enumerate(NAMES):
        make_adapter(tiny_model(**MODEL), root / name, seed)
    return root


@pytest.fixture(scope="module")
def server(root):
    from ray import serve

    from raylora.server.ray_serve import build_app

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {"model": tiny_model(**MODEL), "served_model_name": "base", "adapters": str(root)}
    with one_node():
        try:
            serve.start(http_options={"host": "127.0.0.1", "port": port})
            serve.run(build_app(settings | {"deployment_config": {"num_replicas": 2}}))
            yield Server(f"http://127.0.0.1:{port}")
        finally:
            serve.shutdown()


def test_on_a_local_ray_every_port_is_on_loopback(server):
    serving = [p for p in psutil.Process().children(recursive=True) if p.name().startswith("ray::")]
    found = [c.laddr.ip for p in serving for c in p.net_connections() if c.status == "LISTEN"]
    assert found and all(ip_address(each.removeprefix("::ffff:")).is_loopback for each in found)


def test_each_name_gets_pefts_tokens_from_a_replica_that_holds_it(server, root):
    plain = reference(tiny_model(**MODEL), None).greedy(IDS, 6)
    expected = {"base": (None, plain)}
    for name in NAMES:
        tokens = reference(tiny_model(**MODEL), str(root / name)).greedy(IDS, 6)
        expected[name] = AdapterSources().digest(str(root / name)), tokens
        assert tokens != plain

    def ask_each():
        for name, (digest, tokens) in expected.items():
            whole = server.post(COMPLETIONS, model=name, **ASKED)
            assert (whole["lora_digest"], whole["choices"][0]["token_ids"]) == (digest, tokens)
            chunks = server.chunks(COMPLETIONS, model=name, **ASKED)
            assert [i for each in chunks for i in each["choices"][0]["token_ids"]] == tokens
        return server.metric("raylora:adapter_reads_total")

    for name in NAMES:
        server.post(COMPLETIONS, model=name, **ASKED)
        time.sleep(1)  # The router hears from Serve's controller who holds what.
    # A router that did not know would put nearly every adapter on both.
    reads = [ask_each() for _ in range(4)][-1]
    assert len(reads) == 2 and sum(reads) == len(NAMES) and min(reads) > 0


def test_refusals_keep_their_status(server):
    with pytest.raises(openai.NotFoundError):
        server.openai.completions.create(model="nobody", prompt="a", stream=True)
    assert "temperature" in server.refusal(COMPLETIONS, 400, model="a", prompt="a", temperature=-1)
    assert [card.id for card in server.openai.models.list()] == ["base", *NAMES]
    assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_its_request_in_the_replica(server, stream):
    before = sum(server.metric("vllm:generation_tokens_total"))
    endless = {"model": "a", "prompt": IDS, "max_tokens": 25_000, "ignore_eos": True}
    with server.begun(COMPLETIONS, stream=stream, **endless):
        server.wait_for("vllm:num_requests_running", 1)
    for name in ("vllm:num_requests_running", "raylora:pending_requests"):
        server.wait_for(name, 0)
    assert sum(server.metric("vllm:generation_tokens_total")) - before < 25_000
