"""A job's adapters when their store is silent or down."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from raylora import LLM, AdapterError, ConfigError, LoRARequest, SamplingParams
from raylora.adapters.cache import trust
from raylora.adapters.sources import fetch_model
from raylora.adapters.sources.object_store import StoreFolder
from raylora.storage import stores
from raylora.storage.paths import StoragePath
from raylora.storage.uris import parse
from tests.support.folders import read_folder
from tests.support.parity import assert_exact
from tests.support.tiny import make_adapter, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=2, logprobs=2, ignore_eos=True)


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [make_adapter(model, root / str(seed), seed=seed) for seed in range(2)]


@pytest.fixture(scope="module")
def llm(model, tmp_path_factory):
    cache = str(tmp_path_factory.mktemp("cache"))
    with LLM(model, lora_cache_dir=cache, adapter_refresh_seconds=300) as llm:
        yield llm


@pytest.fixture
def silent(s3_server, monkeypatch):
    """The URIs of a store whose connections the kernel accepts, and nobody answers."""
    monkeypatch.setattr(stores, "S3_ATTEMPTS", 1)
    monkeypatch.setattr(stores, "S3_TIMEOUT_S", 2)
    with socket.create_server(("127.0.0.1", 0), backlog=64) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        yield f"s3://bucket/{{}}?endpoint_override={address}&scheme=http&region=us-east-1".format


def generate(llm, *locations):
    requests = [LoRARequest("tenant", 1, location) for location in locations]
    return llm.generate(["Hello there"] * len(requests), GREEDY, requests, return_exceptions=True)


def test_a_silent_store_fails_its_own_rows_only(llm, model, adapters, bucket, silent):
    remote = bucket.put("a", read_folder(adapters[1])) + "&request_timeout=30"
    # Making a client waits for requests under way, and can stall this process's own server.
    for uri in (remote, silent(0)):
        StoreFolder(parse(uri))
    *failed, on_disk, elsewhere = generate(llm, *map(silent, range(40)), adapters[0], remote)
    for number, error in enumerate(failed):
        assert isinstance(error, AdapterError)
        assert f"bucket/{number}?" in str(error) and "unreachable or busy" in str(error)
    assert_exact(on_disk, model, adapters[0])
    assert_exact(elsewhere, model, adapters[1])


def test_a_silent_store_fails_a_base_model_and_a_jobs_files(silent, tmp_path):
    with ThreadPoolExecutor() as pool:
        base = pool.submit(fetch_model, silent("model"), str(tmp_path))
        with pytest.raises(OSError, match="NETWORK_CONNECTION"):
            StoragePath.parse(silent("rows.csv")).exists()
        with pytest.raises(ConfigError, match="unreachable or busy"):
            base.result()


def test_a_loaded_adapter_costs_no_request_and_rides_out_an_outage(
    llm, model, adapters, bucket, monkeypatch
):
    now = [0]
    monkeypatch.setattr(trust, "monotonic", lambda: now[0])
    monkeypatch.setattr(stores, "S3_ATTEMPTS", 1)
    uri = bucket.put("a", read_folder(adapters[0]))
    generate(llm, uri)
    bucket.put("a", read_folder(adapters[1]))
    bucket.server.requests.clear()
    assert_exact(generate(llm, uri)[0], model, adapters[0])
    assert not bucket.server.requests

    now[0] += 300
    bucket.server.intercept = lambda *_: (503, "ServiceUnavailable")
    loaded, new = generate(llm, uri, bucket.uri("b"))
    assert_exact(loaded, model, adapters[0])
    assert isinstance(new, AdapterError)

    now[0] += 300
    bucket.server.intercept = lambda *_: None
    assert_exact(generate(llm, uri)[0], model, adapters[1])
