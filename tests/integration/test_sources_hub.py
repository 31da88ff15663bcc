import threading

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from raylora import AdapterError
from raylora.adapters import files
from raylora.adapters.naming import AdapterNames
from raylora.adapters.sources import AdapterSources
from raylora.adapters.sources.hub_client import tree_at
from tests.support.folders import CONFIG, WEIGHTS, adapter_contents, cached_bytes, write_folder
from tests.support.hub_server import hub as hub


@pytest.fixture
def sources(tmp_path):
    return AdapterSources(str(tmp_path / "cache"), None)


def nested(**folders):
    return {
        f"{name}/{path}": content
        for name, weights in folders.items()
        for path, content in adapter_contents(weights).items()
    }


def test_revisions_and_subfolders(hub, sources, tmp_path):
    old = hub.push("org/repo", adapter_contents(b"old"))
    hub.push("org/repo", adapter_contents(b"main", extra=nested(a1=b"a1", a10=b"a10")))
    hub.push("org/repo", nested(a1=b"tagged"), branch="v2")
    hub.push("org/repo", nested(a1=b"proposed"), branch="refs/pr/7")
    for location, weights in {
        "org/repo": b"main",
        "hf://org/repo/": b"main",
        f"org/repo@{old}": b"old",
        "org/repo/a1": b"a1",
        "org/repo@v2/a1/": b"tagged",
        "hf://org/repo@refs/pr/7/a1": b"proposed",
    }.items():
        assert sources.read(location).contents == adapter_contents(weights)
    local = write_folder(tmp_path / "local", adapter_contents(b"main"))
    assert sources.digest("org/repo") == sources.digest(local)


def test_a_repository_serves_as_a_root(hub, sources):
    hub.push("org/repo", nested(alice=b"a", bob=b"b"), branch="v1")
    location = AdapterNames("base", "hf://org/repo@v1", None).resolve("bob").lora_path
    assert sources.read(location).contents[WEIGHTS] == b"b"
    assert sources.find("org/repo@v1") == [("alice", "hf://org/repo@v1/alice"), ("bob", location)]


def test_a_push_is_seen_and_a_check_costs_one_request_or_none(hub, sources):
    commit = hub.push("org/repo", adapter_contents(b"1"))
    first = sources.open("org/repo").version()
    hub.requests.clear()
    assert sources.open("org/repo").version() == first
    assert sources.open(f"org/repo@{commit}").version().stamps == first.stamps
    assert hub.requests == [("HEAD", f"/org/repo/resolve/main/{CONFIG}")]

    hub.push("org/repo", adapter_contents(b"1", extra={"README.md": b"notes"}))
    assert sources.open("org/repo").version() == first
    hub.push("org/repo", adapter_contents(b"2"))
    assert sources.read("org/repo").contents[WEIGHTS] == b"2"


def test_downloads_stay_within_the_disk_budget(hub, tmp_path):
    sources = AdapterSources(str(tmp_path / "cache"), 25_000)
    for number in range(5):
        hub.push(f"org/repo{number}", adapter_contents(bytes([number]) * 10_000))
        sources.read(f"org/repo{number}")
    assert 20_000 < cached_bytes(tmp_path) <= 25_000
    assert not (tmp_path / "hub-cache").exists()
    hub.requests.clear()
    sources.read("org/repo4")
    assert [method for method, _ in hub.requests] == ["HEAD"]


def test_busy_answers_and_cut_or_damaged_downloads_are_retried(hub, sources):
    hub.push("org/repo", adapter_contents(b"weights"))
    faults = {
        "/api/": [(429, {}, b""), (503, {}, b"")],
        "/lfs/": [(200, {"Content-Length": 7}, b"wei"), (200, {}, b"wEights"), (502, {}, b"")],
    }
    hub.intercept = lambda _, path: faults[path[:5]].pop() if faults.get(path[:5]) else None
    assert sources.read("org/repo").contents[WEIGHTS] == b"weights"
    assert not any(faults.values())


@pytest.mark.parametrize("route", ["/resolve/main/", "/tree/", "/lfs/"])
def test_a_rate_limit_is_waited_out_once(hub, sources, route):
    limited = (429, {"RateLimit": '"api";r=0;t=120'}, b"")
    hub.intercept = lambda _, path: limited if route in path and sum(hub.pauses) < 120 else None
    for name in "abc":
        hub.push(f"org/{name}", adapter_contents(name.encode()))
        assert sources.read(f"org/{name}").contents[WEIGHTS] == name.encode()
    assert hub.pauses == [121]


@pytest.mark.parametrize("route", ["/resolve/main/", "/tree/", "/lfs/"])
def test_a_hub_that_never_answers_is_given_up(hub, sources, monkeypatch, route):
    hub.push("org/repo", adapter_contents())
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.1)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    over = threading.Event()
    hub.intercept = lambda _, path: (over.wait(60) and None) if route in path else None
    with pytest.raises(AdapterError, match="no answer from the Hub"):
        sources.read("org/repo")
    over.set()


def test_a_client_that_another_thread_has_closed_fails_no_read(hub, sources, monkeypatch):
    hub.push("org/repo", adapter_contents())
    closed, session = [None, _http.get_session()], _http.get_session
    _http.close_session()
    monkeypatch.setattr(_http, "get_session", lambda: closed.pop() if closed else session())
    assert sources.read("org/repo").contents == adapter_contents()
    assert not closed


def test_a_file_that_always_arrives_damaged_is_refused(hub, sources):
    hub.push("org/repo", adapter_contents(b"weights"))
    hub.intercept = lambda _, path: (200, {}, b"wEights") if path.startswith("/lfs/") else None
    with pytest.raises(AdapterError, match="arrived damaged"):
        sources.read("org/repo")


def test_a_repository_of_thousands_of_files_is_listed_whole_and_once(hub, sources):
    hub.push("org/repo", nested(**{str(number): b"%d" % number for number in range(1200)}))
    assert len(sources.find("org/repo")) == 1200
    names = AdapterNames("base", "hf://org/repo", None)
    assert sources.read(names.resolve("1199.0").lora_path).contents[WEIGHTS] == b"1199"
    assert sum(path.startswith("/api/") for _, path in hub.requests) == 3


def test_over_1024_pinned_repositories_are_listed_once_each(hub):
    pinned = [(f"org/r{n}", hub.push(f"org/r{n}", adapter_contents())) for n in range(1030)]
    for repo, commit in pinned * 2:
        assert tree_at(repo, commit).entries("").files == {CONFIG, WEIGHTS}
    assert len(hub.requests) == len(pinned)


def test_refusals_name_their_cause(hub, sources):
    hub.push("org/repo", nested(alice=b"a"))
    hub.push("org/model", {"config.json": b"{}", "model.safetensors": b"w"})
    hub.push("org/big", adapter_contents(extra={CONFIG: bytes(files.MAX_CONFIG_BYTES + 1)}))
    answers = {"gated": (403, {"X-Error-Code": "GatedRepo"}, b""), "down": (500, {}, b"")}
    hub.intercept = lambda _, path: answers.get(path.split("/")[2])
    for location, message in {
        "org/absent": "no such folder, and no such Hub repository",
        "org/repo@absent": "no such branch, tag or commit",
        "org/repo/ali": "no such folder",
        f"org/repo/alice/{WEIGHTS}": "it is a file",
        "org/repo": "found alice/",
        "org/model": "a full model",
        "org/big": "the limit is 4 MiB",
        "org/gated": "gated.*HF_TOKEN",
        "org/down": "kept answering with status 500",
        "org/a--b": "not a Hub id",
    }.items():
        with pytest.raises(AdapterError, match=message) as caught:
            sources.read(location)
        assert location in str(caught.value)
    assert all(path.startswith("/api/") for method, path in hub.requests if method == "GET")


def test_offline_the_hubs_own_cache_is_read(hub, sources, monkeypatch, tmp_path):
    repository = tmp_path / "hub-cache" / "models--org--repo"
    write_folder(repository / "snapshots" / ("a" * 40), nested(alice=b"a"))
    write_folder(repository / "refs", {"main": b"a" * 40})
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert sources.read("org/repo/alice").contents[WEIGHTS] == b"a"
    with pytest.raises(AdapterError, match="HF_HUB_OFFLINE is set"):
        sources.read("org/other")
    assert not hub.requests
