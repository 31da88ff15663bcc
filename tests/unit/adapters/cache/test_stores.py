"""The host cache over stores that hang and fail. An "adapter" here is its one file's bytes."""

import threading
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from raylora import AdapterError
from raylora.adapters.cache import trust
from raylora.adapters.cache.host import HostCache
from raylora.adapters.cache.queues import MAX_CHECKS, MAX_LOADS
from raylora.adapters.cache.store_queues import MAX_STORES
from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources.folder import Stamp, StoreDownError
from raylora.adapters.sources.source import AdapterChangedError, Fingerprint

WAIT_S = 60
REFRESH_S = 300


class Store:
    def __init__(self, name):
        self.name, self.calls, self.versions, self.downloaded = name, [], {}, set()
        # The calls that hang until `time_out` is set, and then fail.
        self.hangs = lambda call, name: False
        self.hung, self.time_out = threading.Semaphore(0), threading.Event()

    def __getitem__(self, name):
        return Source(self, str(name))

    def ask(self, call, name):
        self.calls.append(call)
        if self.hangs(call, name):
            self.hung.release()
            self.time_out.wait(WAIT_S)
            raise StoreDownError("no answer")
        if (version := self.versions.get(name, "v1")) is None:
            raise AdapterError("no such folder")
        return Fingerprint((("file", Stamp(1, f"{name} {version}")),))

    def go_down(self):
        self.hangs = lambda *_: True
        self.time_out.set()

    def wait_for_hung(self, calls):
        assert all(self.hung.acquire(timeout=WAIT_S) for _ in range(calls))


@dataclass(frozen=True)
class Source:
    at: Store
    name: str

    @property
    def store(self):
        return self.at.name

    def version(self):
        return self.at.ask("check", self.name)

    def read(self, version):
        if self.at.ask("read", self.name) != version:
            raise AdapterChangedError
        self.at.downloaded.add(version)
        return self.read_downloaded(version)

    def read_downloaded(self, version):
        files = AdapterFiles(self.name, {"file": version.stamps[0][1].version.encode()})
        return files if version in self.at.downloaded else None


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(trust, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def make_cache():
    caches = []

    def load(files):
        return SimpleNamespace(digest=files.digest, text=files.contents["file"], host_bytes=1)

    def make(refresh_seconds=REFRESH_S, max_count=None):
        caches.append(HostCache(load, 1000, max_count, refresh_seconds))
        return caches[-1]

    yield make
    for cache in caches:
        cache.close()


def use(cache, source):
    hold = cache.acquire(source).result(WAIT_S)
    text = hold.adapter.text.decode()
    hold.release()
    return text


def test_a_remote_check_is_trusted_for_its_time_and_a_local_one_never(make_cache, clock):
    cache, remote, local = make_cache(), Store("s3"), Store(None)
    assert use(cache, remote["a"]) == use(cache, local["a"]) == "a v1"
    remote.versions["a"] = local.versions["a"] = "v2"
    clock.now = REFRESH_S - 1
    assert (use(cache, remote["a"]), use(cache, local["a"])) == ("a v1", "a v2")
    assert remote.calls == ["check", "read"]
    clock.now = REFRESH_S
    assert use(cache, remote["a"]) == "a v2"


def test_a_trusted_version_that_is_gone_is_checked_again(make_cache):
    cache, store = make_cache(max_count=1), Store("s3")
    for name in "ab":
        use(cache, store[name])
    store.versions["a"] = "v2"
    assert use(cache, store["a"]) == "a v2"


def test_one_timeout_carries_all_loaded_adapters_through_an_outage(make_cache, clock, caplog):
    cache, store = make_cache(), Store("s3")
    for name in "abc":
        use(cache, store[name])
    store.go_down()
    store.calls.clear()
    for _ in range(2):
        clock.now += REFRESH_S
        assert [use(cache, store[name]) for name in "abc"] == ["a v1", "b v1", "c v1"]
    assert store.calls == ["check"] * 2
    assert ["stay in use" in message for message in caplog.messages] == [True]


def test_a_deleted_adapter_does_not_come_back_in_an_outage(make_cache, clock):
    cache, store = make_cache(), Store("s3")
    use(cache, store["a"])
    store.versions["a"] = None
    clock.now += REFRESH_S
    with pytest.raises(AdapterError, match="no such folder"):
        use(cache, store["a"])
    store.go_down()
    with pytest.raises(AdapterError, match="adapter a: no answer"):
        use(cache, store["a"])


def test_one_adapter_that_never_answers_does_not_freeze_the_others(make_cache, clock):
    cache, store = make_cache(), Store("s3")
    use(cache, store["a"])
    store.time_out.set()
    store.hangs, store.versions["a"] = lambda _, name: name == "broken", "v2"
    for now in (0, REFRESH_S - 1):
        clock.now = now
        with pytest.raises(AdapterError, match="no answer"):
            use(cache, store["broken"])
    clock.now = REFRESH_S
    assert use(cache, store["a"]) == "a v2"


def test_with_no_trust_an_outage_is_an_error_and_is_not_remembered(make_cache):
    cache, store = make_cache(0), Store("s3")
    use(cache, store["a"])
    store.go_down()
    with pytest.raises(AdapterError, match="no answer"):
        use(cache, store["a"])
    store.hangs = lambda *_: False
    assert use(cache, store["a"]) == "a v1"


@pytest.mark.parametrize(("call", "width"), [("check", MAX_CHECKS), ("read", MAX_LOADS)])
def test_a_hung_store_holds_up_no_other_and_its_queue_fails_together(make_cache, call, width):
    cache, store = make_cache(), Store("hung")
    use(cache, store["loaded"])
    store.calls.clear()
    store.hangs = lambda made, _: made == call
    waiting = [cache.acquire(store[number]) for number in range(100)]
    store.wait_for_hung(width)
    for source in (Store(None)["a"], Store("other")["b"], store["loaded"]):
        assert use(cache, source) == f"{source.name} v1"
    assert not any(future.done() for future in waiting)
    store.time_out.set()
    for number, future in enumerate(waiting):
        assert str(future.exception(WAIT_S)) == f"adapter {number}: no answer"
    if call == "check":
        assert len(store.calls) == width


def test_what_is_on_disk_is_loaded_though_the_downloads_before_it_fail(make_cache):
    cache, store = make_cache(max_count=1), Store("s3")
    for name in ("evicted", *range(MAX_LOADS + 1), "last"):
        use(cache, store[name])
    store.downloaded = {store["evicted"].version()}
    store.calls.clear()
    store.hangs = lambda *_: True
    lost = [cache.acquire(store[number]) for number in range(MAX_LOADS + 1)]
    on_disk = cache.acquire(store["evicted"])
    store.wait_for_hung(MAX_LOADS)
    store.time_out.set()
    assert on_disk.result(WAIT_S).adapter.text == b"evicted v1"
    assert all("no answer" in str(future.exception(WAIT_S)) for future in lost)
    assert store.calls == ["read"] * MAX_LOADS


def test_a_store_that_answers_some_fails_only_the_others(make_cache):
    cache, store = make_cache(), Store("s3")
    store.hangs = lambda _, name: name == "broken"
    broken = cache.acquire(store["broken"])
    store.wait_for_hung(1)
    use(cache, store["a"])
    waiting = [cache.acquire(store[number]) for number in range(100)]
    store.time_out.set()
    assert broken.exception(WAIT_S) and all(future.result(WAIT_S) for future in waiting)


def test_local_folders_go_on_however_many_stores_hang(make_cache):
    cache, stores = make_cache(), [Store(f"s{number}") for number in range(50)]
    for store in stores:
        store.hangs = lambda *_: True
    waiting = [cache.acquire(store["a"]) for store in stores]
    for store in stores[: MAX_STORES * MAX_CHECKS]:
        store.wait_for_hung(1)
    assert use(cache, Store(None)["a"]) == "a v1"
    assert sum(len(store.calls) for store in stores) == MAX_STORES * MAX_CHECKS
    for store in stores:
        store.time_out.set()
    assert all(future.exception(WAIT_S) for future in waiting)
