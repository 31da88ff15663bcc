"""Who waits for whom, with streams that only keep a record. tests/gpu races the real ones."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass, field

import pytest
import torch

from raylora.kernels.triton import adapter_copies
from raylora.kernels.triton.adapter_copies import AdapterCopies


@dataclass
class Event:
    follows: set = field(default_factory=set)

    def query(self):
        return False

    def record(self, stream):
        self.follows = set(stream.follows)

    def synchronize(self):
        pass


class Stream(Event):
    def record_event(self):
        return Event(set(self.follows))

    def wait_event(self, event):
        self.follows |= event.follows


class Card:
    """`steps.follows` and `lane.follows` name all that the next work on each must wait for."""

    def __init__(self, monkeypatch):
        self.steps, self.lane, self.arena = Stream(), Stream(), torch.zeros(12)
        self.may_copy = threading.Event()
        self.may_copy.set()
        empty = torch.empty

        def copying(stream):
            self.may_copy.wait()
            stream.follows.add(f"copy {sum(n.startswith('copy') for n in stream.follows)}")
            return nullcontext()

        monkeypatch.setattr(adapter_copies, "_LANES", 1)
        monkeypatch.setattr(adapter_copies, "_PIECE_BYTES", 6)
        monkeypatch.setattr(adapter_copies, "side_stream", lambda device: self.lane)
        monkeypatch.setattr(torch, "empty", lambda *a, pin_memory, **k: empty(*a, **k))
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        monkeypatch.setattr(torch.cuda, "Event", lambda blocking: Event())
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: self.steps)
        monkeypatch.setattr(torch.cuda, "stream", copying)
        self.copies = AdapterCopies(self.arena)

    def load(self, slot, place):
        self.copies.start(slot, 16 * place, torch.full((4,), slot + 1.0))

    def step(self, name, *slots):
        self.copies.use(slots)
        waited = set(self.steps.follows)
        self.steps.follows.add(name)
        return waited


@pytest.fixture
def card(monkeypatch):
    return Card(monkeypatch)


def test_a_step_waits_for_its_own_adapters_and_no_others(card):
    card.load(0, place=0)
    assert card.step("first", 0) == {"copy 0"}
    card.may_copy.clear()
    card.load(1, place=1)
    assert "copy 1" not in card.step("second", 0)
    card.may_copy.set()
    assert "copy 1" in card.step("third", 0, 1)
    assert card.arena.tolist() == [1] * 4 + [2] * 4 + [0] * 4


def test_a_copy_into_a_full_arena_waits_for_the_last_reader_and_not_the_last_step(card):
    card.load(0, place=0)
    card.load(1, place=1)
    card.step("reader", 0, 1)
    card.load(2, place=2)
    card.step("running", 1, 2)
    card.copies.retire(0)
    card.load(3, place=0)
    card.step("next", 3)
    assert "reader" in card.lane.follows and "running" not in card.lane.follows
    card.copies.retire(1)
    card.load(4, place=1)
    card.step("last", 4)
    assert "running" in card.lane.follows and "next" not in card.lane.follows
    assert card.arena.tolist() == [4] * 4 + [5] * 4 + [3] * 4


def test_a_copy_over_what_was_the_kv_cache_waits_for_every_step(card):
    card.load(0, place=2)
    card.step("used the blocks", 0)
    card.load(1, place=1)
    card.step("next", 1)
    assert "used the blocks" in card.lane.follows


def test_an_adapter_that_no_step_used_has_landed_before_its_room_is_reused(card):
    card.load(0, place=0)
    card.copies.retire(0)
    assert "copy 0" in card.steps.follows
