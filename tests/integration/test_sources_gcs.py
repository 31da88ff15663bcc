import pytest

from raylora import AdapterError
from raylora.adapters.sources import AdapterSources
from raylora.storage import stores
from tests.support.folders import WEIGHTS, adapter_contents
from tests.support.gcs_server import GcsServer


@pytest.fixture
def gcs():
    server = GcsServer({f"root/alice/{path}": data for path, data in adapter_contents().items()})
    yield server
    server.stop()


def test_an_adapter_is_found_and_read_and_an_overwrite_is_seen(gcs, tmp_path):
    # The server is a thread of this process, so a request made with the GIL held gets no answer.
    sources = AdapterSources(str(tmp_path))
    assert sources.find(gcs.uri("root")) == [("alice", gcs.uri("root/alice"))]
    assert sources.read(gcs.uri("root/alice")).contents == adapter_contents()

    other = adapter_contents()[WEIGHTS][::-1]
    gcs.objects[f"root/alice/{WEIGHTS}"], gcs.created = other, "2025-01-01T00:00:00.002Z"
    assert sources.read(gcs.uri("root/alice")).contents[WEIGHTS] == other


def test_a_missing_folder_is_not_retried(gcs, tmp_path):
    for path, message in {"root/ali": "no such folder", f"root/alice/{WEIGHTS}": "a file"}.items():
        gcs.requests.clear()
        with pytest.raises(AdapterError, match=message):
            AdapterSources(str(tmp_path)).read(gcs.uri(path))
        assert len(gcs.requests) <= 4


def test_a_busy_store_is_given_up_at_the_limit(gcs, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "GCS_RETRY_S", 1)
    gcs.busy = True
    with pytest.raises(AdapterError, match="unreachable or busy"):
        AdapterSources(str(tmp_path)).read(gcs.uri("root/alice"))
