"""The host cache over real folders. An "adapter" here is as large as its weights file."""

import random
import shutil
import threading
import time
import weakref
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from raylora import AdapterError, EngineDeadError
from raylora.adapters.cache import host, queues
from raylora.adapters.cache.host import HostCache
from raylora.adapters.sources import AdapterSources, folder
from tests.support.folders import WEIGHTS, adapter_contents, write_folder

WAIT_S = 60


@dataclass(eq=False)
class Loaded:
    digest: str
    weights: bytes
    host_bytes: int


class Gate:
    """Stops the threads that pass through it, from `shut` until `open`."""

    def __init__(self):
        self.reached, self._open = threading.Event(), threading.Event()
        self.open = self._open.set
        self.shut = self._open.clear
        self.open()

    def pass_through(self):
        if not self._open.is_set():
            self.reached.set()
            self._open.wait(WAIT_S)


@dataclass(frozen=True)
class Watched:
    """A real folder's source, whose calls a `Rig` counts, holds up and breaks."""

    rig: "Rig"
    name: str
    store = None

    def version(self):
        self.rig.checks += 1
        version = self.rig.sources.open(self.name).version()
        self.rig.after_check.pass_through()
        return version

    def read(self, version):
        if self.rig.read_faults:
            self.rig.read_faults.pop()()
        return self.rig.sources.open(self.name).read(version)


class Rig:
    def __init__(self, root, max_bytes, max_count):
        self.sources = AdapterSources()
        self.root = root
        self.checks, self.loads, self.read_faults, self.load_faults = 0, [], [], []
        self.after_check, self.before_load = Gate(), Gate()
        self.cache = HostCache(self.load, max_bytes, max_count)

    def source(self, name):
        return Watched(self, str(self.root / name))

    def load(self, files):
        self.before_load.pass_through()
        self.loads.append(Path(files.location).name)
        if self.load_faults:
            raise self.load_faults.pop()
        weights = files.contents[WEIGHTS]
        if weights.startswith(b"bad"):
            raise KeyError("lora_A")
        return Loaded(files.digest, weights, len(weights))

    def write(self, name, weights=None, size=10):
        write_folder(self.root / name, adapter_contents((weights or name).encode().ljust(size)))

    def acquire(self, name):
        if not (self.root / name).exists():
            self.write(name)
        return self.cache.acquire(self.source(name))

    def hold(self, name):
        return self.acquire(name).result(WAIT_S)

    def use(self, *names):
        for name in names:
            self.hold(name).release()

    def settle(self):
        deadline = time.monotonic() + WAIT_S
        while not self.cache.settled():
            assert time.monotonic() < deadline
            time.sleep(0.001)

    def settled_acquire(self, name):
        future = self.acquire(name)
        self.settle()
        return future


@pytest.fixture
def make_rig(tmp_path):
    rigs = []

    def make(max_bytes=1000, max_count=None):
        rigs.append(Rig(tmp_path, max_bytes, max_count))
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.after_check.open()
        rig.before_load.open()
        rig.cache.close()


def test_requests_share_a_check_that_starts_after_them_and_a_load(make_rig):
    rig = make_rig()
    rig.write("a", "old")
    rig.use("a")
    rig.after_check.shut()
    early = rig.acquire("a")
    assert rig.after_check.reached.wait(WAIT_S)
    rig.write("a", "new")
    late = [rig.acquire("a") for _ in range(50)]
    assert not rig.cache.settled()
    rig.after_check.open()

    assert early.result(WAIT_S).adapter.weights.strip() == b"old"
    assert {future.result(WAIT_S).adapter.weights.strip() for future in late} == {b"new"}
    assert (rig.checks, rig.cache.reads, rig.cache.holds) == (3, 2, 51)


def test_known_folders_that_are_checked_in_one_turn_each_get_their_own_outcome(make_rig):
    rig = make_rig()
    names = ["same", "changed", "deleted", "also the same"]
    rig.use(*names)
    rig.write("changed", "new")
    shutil.rmtree(rig.root / "deleted")
    claims = rig.cache.acquire_each([(rig.source(name), 1) for name in names])
    assert "no such folder" in str(claims.pop(2).exception(WAIT_S))
    weights = [claim.result(WAIT_S).adapter.weights.strip() for claim in claims]
    assert weights == [b"same", b"new", b"also the same"]


def test_equal_content_at_two_locations_is_one_adapter(make_rig):
    rig = make_rig(max_count=1)
    for name in "abc":
        rig.write(name, "same")
    futures = [rig.acquire("a"), rig.acquire("b")]
    adapters = {future.result(WAIT_S).adapter for future in futures}
    assert adapters == {rig.hold("c").adapter}
    assert "c" not in rig.loads and rig.cache.bytes == 10


@pytest.mark.parametrize("limits", [{"max_bytes": 35}, {"max_count": 3}])
def test_the_least_recently_used_go_and_held_ones_stay(make_rig, limits):
    rig = make_rig(**limits)
    held = rig.hold("a")
    rig.use("b", "c", "b", "d", "b", "c")
    assert rig.hold("a").adapter is held.adapter
    assert rig.loads == ["a", "b", "c", "d", "c"]
    assert rig.cache.bytes == 30


def test_an_evicted_adapter_is_freed_though_its_hold_is_still_about(make_rig):
    rig = make_rig(max_count=1)
    hold = rig.hold("a")
    adapter = weakref.ref(hold.adapter)
    hold.release()
    rig.use("b")
    rig.settle()
    assert adapter() is None


def test_misses_wait_for_room_oldest_first(make_rig):
    rig = make_rig(max_count=1)
    hold = rig.hold("a")
    waiting = [rig.settled_acquire(name) for name in "edcb"]
    assert rig.loads == ["a", "e"]
    hold.release()
    hold.release()
    rig.settle()
    assert [future.done() for future in waiting] == [True, False, False, False]
    for turn, future in enumerate(waiting, start=1):
        assert [each.done() for each in waiting].count(True) == turn and future.done()
        future.result().release()
        rig.settle()
    assert rig.cache.holds == 0


def test_hits_pass_a_waiting_miss_only_so_often(make_rig, monkeypatch):
    monkeypatch.setattr(queues, "MAX_PASSES", 5)
    rig = make_rig(max_count=1)
    hold = rig.hold("hot")
    rare = rig.settled_acquire("rare")
    # The hot adapter is never idle: each of its requests starts before the last one ends.
    for _ in range(5):
        hold, previous = rig.hold("hot"), hold
        previous.release()
    held_back = rig.settled_acquire("hot")
    assert not held_back.done() and not rare.done()
    hold.release()
    rare.result(WAIT_S).release()
    assert held_back.result(WAIT_S).adapter.weights.strip() == b"hot"


def test_cancelling_a_miss_frees_the_hits_behind_it(make_rig, monkeypatch):
    monkeypatch.setattr(queues, "MAX_PASSES", 0)
    rig = make_rig(max_count=1)
    rig.hold("hot")
    rare, hot = rig.settled_acquire("rare"), rig.settled_acquire("hot")
    assert not hot.done() and rare.cancel()
    hot.result(WAIT_S)
    assert rig.cache.holds == 2


def test_cancelled_requests_leave_no_hold(make_rig):
    rig = make_rig()
    rig.before_load.shut()
    first, cancelled_late, cancelled_early = (rig.acquire("a") for _ in range(3))
    assert rig.before_load.reached.wait(WAIT_S) and cancelled_early.cancel()
    # This may run when the second's hold has been counted but not yet handed over.
    first.add_done_callback(lambda _: cancelled_late.cancel())
    rig.before_load.open()
    rig.settle()
    assert cancelled_late.cancelled() and rig.cache.holds == 1


def test_a_failed_adapter_is_loaded_again_only_once_it_changes(make_rig):
    rig = make_rig()
    rig.write("a", "bad")
    for _ in range(3):
        with pytest.raises(AdapterError, match=f"{rig.root}/a: .*KeyError: 'lora_A'"):
            rig.hold("a")
    assert rig.loads == ["a"]
    rig.write("a", "mended")
    assert rig.hold("a").adapter.weights.strip() == b"mended"


def test_a_fault_of_storage_is_not_held_against_the_adapter(make_rig):
    def unplug():
        raise AdapterError("the store is down")

    rig = make_rig()
    with pytest.raises(AdapterError, match="no such folder"):
        rig.cache.acquire(rig.source("a")).result(WAIT_S)
    rig.read_faults = [unplug]
    with pytest.raises(AdapterError, match=f"{rig.root}/a: the store is down"):
        rig.hold("a")
    assert rig.hold("a").adapter.weights.strip() == b"a"


def refusal_from(cause):
    error = AdapterError("it is damaged")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "fault",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        MemoryError(),
        OSError("too many open files"),
        RuntimeError("CUDA error: device busy"),
        refusal_from(MemoryError()),
        refusal_from(RuntimeError("DefaultCPUAllocator: can't allocate memory")),
    ],
    ids=repr,
)
def test_a_passing_fault_of_a_load_is_not_remembered(make_rig, fault):
    rig = make_rig()
    rig.load_faults = [fault]
    with pytest.raises(AdapterError):
        rig.hold("a")
    assert rig.hold("a").adapter.weights.strip() == b"a"


def test_files_that_change_after_their_check_are_checked_again(make_rig):
    rig = make_rig()
    rig.read_faults = [lambda: rig.write("a", "second")]
    assert rig.hold("a").adapter.weights.strip() == b"second"
    rig.read_faults = [lambda: rig.write("b")] * 99
    with pytest.raises(AdapterError, match="kept changing"):
        rig.hold("b")


def test_an_adapter_over_the_whole_budget_is_refused_by_the_settings_name(make_rig):
    rig = make_rig(max_bytes=100)
    rig.use("small")
    rig.write("large", size=101)
    for _ in range(2):
        with pytest.raises(AdapterError, match=r"101 bytes.*lora_host_bytes is 100"):
            rig.hold("large")
    rig.use("small")
    assert rig.loads == ["small", "large"]


def test_close_fails_every_waiter_and_frees_the_rest(make_rig):
    rig = make_rig(max_count=1)
    threads = set(threading.enumerate())
    hold = rig.hold("a")
    waiting = [rig.settled_acquire(name) for name in "bc"]
    rig.cache.close()
    for future in (*waiting, rig.acquire("a")):
        assert isinstance(future.exception(0), EngineDeadError)
    hold.release()
    assert (rig.cache.bytes, rig.cache.holds) == (0, 0)
    assert set(threading.enumerate()) <= threads


def test_close_waits_for_a_load_however_long_it_takes(make_rig, monkeypatch):
    monkeypatch.setattr(host, "_CLOSE_WAIT_S", 0)
    rig = make_rig()
    rig.before_load.shut()
    future = rig.acquire("a")
    rig.before_load.reached.wait(WAIT_S)
    future.add_done_callback(lambda _: threading.Timer(0.1, rig.before_load.open).start())
    rig.cache.close()
    assert rig.loads == ["a"] and rig.cache.bytes == 0


def test_a_download_that_outlasts_close_is_never_loaded(make_rig, monkeypatch):
    monkeypatch.setattr(host, "_CLOSE_WAIT_S", 0)
    rig, download = make_rig(), Gate()
    download.shut()
    rig.read_faults = [download.pass_through]
    future = rig.acquire("a")
    download.reached.wait(WAIT_S)
    rig.cache.close()
    assert isinstance(future.exception(0), EngineDeadError)
    download.open()
    rig.settle()
    assert (rig.cache.reads, rig.loads) == (0, [])


def test_100_000_waiters_cost_a_few_checks_and_a_load_per_adapter(make_rig):
    rig = make_rig(max_count=2)
    names = [str(number) for number in range(20)]
    for name in names:
        rig.write(name)
    locations, served = [rig.source(name) for name in names], []

    def serve(future):
        served.append(future.result().release())

    rig.after_check.shut()
    blockers = [rig.acquire(f"blocker{n}") for n in range(queues.MAX_CHECKS)]
    for number in range(100_000):
        rig.cache.acquire(locations[number % 20]).add_done_callback(serve)
    for blocker in blockers:
        blocker.cancel()
    rig.after_check.open()
    rig.settle()
    assert len(served) == 100_000
    assert sorted(rig.loads) == sorted(names) and rig.checks <= 20 + len(blockers)


def bookkeeping(cache):
    tables = [*vars(cache._queues).values(), *vars(cache._memory).values()]
    tables += [each._heap for each in tables if hasattr(each, "_heap")]
    return sum(len(table) for table in tables if hasattr(table, "__len__"))


@pytest.mark.parametrize("seed", range(6))
def test_random_traffic_keeps_every_promise(make_rig, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(queues, "MAX_PASSES", rng.choice([0, 3]))
    monkeypatch.setattr(queues, "REMEMBERED_SOURCES", 2)
    # Each version is a new file of a new size, so none needs its clock tick waited out.
    monkeypatch.setattr(folder, "_FINE_TICK_NS", 0)
    max_count = rng.choice([1, 3, None])
    rig = make_rig(max_bytes=150, max_count=max_count)
    names = list("abcdefghijkl")
    history = {name: [] for name in names}
    pending, holds = [], []

    def publish(name):
        weights = rng.choice(["bad", "same", *[f"{name}{len(history[name])}"] * 4])
        weights = weights.encode().ljust(20 + len(history[name]) * 3)
        history[name].append(weights)
        (rig.root / "next").write_bytes(weights)
        (rig.root / "next").replace(rig.root / name / WEIGHTS)

    def collect():
        for request in [request for request in pending if request[0].done()]:
            pending.remove(request)
            future, name, version = request
            if future.cancelled():
                continue
            if error := future.exception():
                assert isinstance(error, AdapterError)
                since = history[name][version:]
                assert any(weights.startswith(b"bad") for weights in since) or len(since) > 4
            else:
                assert future.result().adapter.weights in history[name][version:]
                holds.append(future.result())
        held = {hold.adapter for hold in holds}
        assert len(held) == len({adapter.digest for adapter in held}) <= (max_count or 150)
        assert sum(adapter.host_bytes for adapter in held) <= rig.cache.bytes <= 150

    for name in names:
        rig.write(name)
        publish(name)
    for _ in range(600):
        action = rng.choices(
            ["acquire", "release", "cancel", "publish", "settle"], [8, 8, 2, 1, 2]
        )[0]
        name = rng.choices(names, [1 / rank for rank in range(1, 13)])[0]
        if action == "acquire":
            pending.append((rig.acquire(name), name, len(history[name]) - 1))
        elif action == "release" and holds:
            holds.pop(rng.randrange(len(holds))).release()
        elif action == "cancel" and pending:
            rng.choice(pending)[0].cancel()
        elif action == "publish":
            publish(name)
        elif action == "settle":
            rig.settle()
            collect()
            assert rig.cache.holds == len(holds)
            assert holds or not pending, "deadlock"
        collect()

    while pending or holds:
        while holds:
            holds.pop().release()
        rig.settle()
        collect()
        assert holds or not pending, "deadlock"
    assert rig.cache.holds == 0
    assert bookkeeping(rig.cache) <= 4 * len(rig.cache._memory) + 12
