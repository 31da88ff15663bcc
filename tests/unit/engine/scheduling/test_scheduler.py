"""The scheduler, its blocks and its leases under any order of arrivals, cancels and restarts."""

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from raylora.adapters.adapter import BASE, Adapter
from raylora.adapters.pool import AdapterPool
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.scheduler import Scheduler, StepLimits
from raylora.engine.scheduling.sequence import Sequence
from raylora.kernels.cpu.bank import InPlaceBank
from raylora.model.rope import RopeRule
from raylora.outputs import EngineStats

BLOCK = 2
VARIANTS = [BASE] + [
    Adapter(f"adapter-{size}", torch.zeros(size), np.zeros((0, 5), np.int64), {}, 2, None, {})
    for size in (1, 2, 3, 4, 5)
]


def new_scheduler(seats, tokens, chunked, blocks, slots):
    bank = InPlaceBank(budget_bytes=4 * 8)
    manager = BlockManager(blocks, BLOCK, max_idle=4)
    limits = StepLimits(seats, tokens, chunked)
    return Scheduler(limits, AdapterPool(bank, slots), manager, RopeRule(), EngineStats()), bank


class SchedulerMachine(RuleBasedStateMachine):
    """Each KV entry is modelled as (the weights that wrote it, every token up to it)."""

    @initialize(
        seats=st.integers(1, 4),
        tokens=st.integers(4, 12),
        chunked=st.booleans(),
        blocks=st.integers(8, 16),
        slots=st.integers(1, 3),
    )
    def start(self, **sizes):
        self.scheduler, self.bank = new_scheduler(**sizes)
        self.final_length = {}
        self.kv = {}

    @rule(
        variant=st.sampled_from(VARIANTS),
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=9),
        new=st.integers(1, 7),
        copies=st.integers(1, 4),
    )
    def arrive(self, variant, prompt, new, copies):
        for _ in range(copies):
            sequence = Sequence(variant, list(prompt), len(prompt), len(prompt) + new)
            self.final_length[sequence] = len(prompt) + new
            self.scheduler.add(sequence)

    @precondition(lambda self: self.final_length)
    @rule(which=st.integers(0, 50))
    def cancel(self, which):
        self.finish(list(self.final_length)[which % len(self.final_length)])

    @rule()
    def fail_a_step(self):
        self.scheduler.schedule()
        self.scheduler.restart()

    @rule()
    def prefetch(self):
        self.scheduler.prefetch()

    @rule(extra_steps=st.integers(0, 3))
    def step(self, extra_steps):
        chunks = self.scheduler.schedule()
        assert bool(chunks) == bool(self.final_length), "work is waiting, and none was scheduled"
        for _ in range(1 + extra_steps):
            chunks = self.scheduler.extend(self.compute(chunks))
        self.compute(chunks)

    def compute(self, chunks):
        def entry(sequence, position):
            place = (sequence.blocks[position // BLOCK], position % BLOCK)
            return place, (sequence.variant.digest, tuple(sequence.token_ids[: position + 1]))

        for sequence, lease, start, stop in chunks:
            assert lease.variant is sequence.variant
            self.kv.update(entry(sequence, position) for position in range(start, stop))
        for sequence, _, _, stop in chunks:
            for place, content in (entry(sequence, position) for position in range(stop)):
                assert self.kv[place] == content
        decoding = [
            chunk.sequence for chunk in chunks if chunk.stop == len(chunk.sequence.token_ids)
        ]
        for sequence in decoding:
            sequence.token_ids.append(sum(sequence.token_ids) % 2)
            if len(sequence.token_ids) == self.final_length[sequence]:
                self.finish(sequence)
        return [sequence for sequence in decoding if sequence in self.final_length]

    def finish(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_length[sequence]

    @invariant()
    def only_running_sequences_hold_anything(self):
        running = self.scheduler.running
        assert len(running) + self.scheduler.waiting == len(self.final_length)
        assert self.scheduler.pool.leases == len(running)
        assert self.scheduler.blocks.used == len({b for s in running for b in s.blocks})

    @invariant()
    def leased_weights_stay_and_blocks_keep_to_one_adapter(self):
        owners = {}
        for sequence in self.scheduler.running:
            if sequence.variant is not BASE:
                assert self.bank.weights[sequence.lease.slot] is sequence.variant.weights
            for block in sequence.blocks:
                assert owners.setdefault(block, sequence.variant) is sequence.variant

    def teardown(self):
        for _ in range(30 * len(getattr(self, "final_length", ()))):
            if self.final_length:
                self.step(0)
        assert not getattr(self, "final_length", ())


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(
    max_examples=150, stateful_step_count=40, derandomize=True, deadline=None, database=None
)


def test_a_rare_adapter_is_served_while_a_popular_one_keeps_arriving():
    scheduler, _ = new_scheduler(seats=4, tokens=64, chunked=True, blocks=64, slots=1)
    rare = Sequence(VARIANTS[2], [1], 1, 4)
    for step in range(60):
        scheduler.add(Sequence(VARIANTS[1], [0], 1, 4))
        if step == 3:
            scheduler.add(rare)
        for chunk in scheduler.schedule():
            if chunk.sequence is rare:
                return
            chunk.sequence.token_ids.append(0)
            if len(chunk.sequence.token_ids) == 4:
                scheduler.remove(chunk.sequence)
    raise AssertionError("the rare adapter starved")
