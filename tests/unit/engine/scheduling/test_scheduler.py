"""The scheduler, its blocks and its leases under any order of arrivals, cancels and failed steps.

A model of the device carries out each plan, after a trip through pickle.
"""

import pickle
from collections import deque

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from raylora.adapters.adapter import BASE, Adapter
from raylora.engine.plan import Evict, Load, Samples, StepOutput
from raylora.engine.scheduling.blocks import BlockManager
from raylora.engine.scheduling.generation import GenerationScheduler
from raylora.engine.scheduling.limits import StepLimits
from raylora.engine.scheduling.pooling import PoolingScheduler
from raylora.engine.scheduling.sequence import Sequence
from raylora.engine.scheduling.slots import AdapterSlots, SharedArena
from raylora.kernels.operands import BANK_ALIGNMENT, BASE_SLOT
from raylora.model.heads.head import Pooling
from raylora.model.rope import RopeRule
from tests.support.sampling import completion

BLOCK = 2
BUDGET = 8 * BANK_ALIGNMENT
# In a shared arena. Blocks and adapters do not end at the same places.
BLOCK_BYTES = 3 * BANK_ALIGNMENT // 4
VARIANTS = [BASE] + [
    Adapter(f"adapter-{size}", weights, np.zeros((0, 5), np.int64), {}, 2, None, {})
    for size in (1, 2, 3, 4, 5)
    for weights in [torch.zeros(size * BANK_ALIGNMENT - 16, dtype=torch.uint8)]
]


def new_scheduler(seats, tokens, chunked, blocks, slots, rope="fixed", in_order=False):
    limits = StepLimits(seats, tokens, chunked, in_order)
    manager = BlockManager(blocks, BLOCK, max_idle=4)
    return GenerationScheduler(
        limits, AdapterSlots(slots, BUDGET), manager, RopeRule(rope, threshold=6)
    )


def new_sequence(variant, prompt, new):
    sample = completion(prompt=prompt, max_tokens=new, ignore_eos=True)
    return Sequence(variant, list(prompt), len(prompt), sample)


def next_token(digest, tokens):
    return (sum(tokens) + len(tokens) // 3 + int((digest or "0")[-1])) % 2


def borrowing_scheduler(seats, tokens, chunked, blocks, slots, rope):
    """One whose KV cache has the adapters' room too, and the size of their arena."""
    size = blocks * BLOCK_BYTES + -blocks * BLOCK_BYTES % BANK_ALIGNMENT + BUDGET
    manager = BlockManager(size // BLOCK_BYTES, BLOCK, max_idle=size)
    adapters = AdapterSlots(slots, BUDGET, SharedArena(size, BLOCK_BYTES, manager.shrink))
    limits = StepLimits(seats, tokens, chunked)
    return GenerationScheduler(limits, adapters, manager, RopeRule(rope, threshold=6)), size


class Device:
    """Each KV entry is modelled as (what wrote it, its token)."""

    def __init__(self, shared_bytes=0):
        self.loads, self.kv, self.sampled = {}, {}, []
        self.shared_bytes = shared_bytes
        self.size = shared_bytes or BUDGET

    def under_an_adapter(self, block):
        return self.shared_bytes and any(
            at < (block + 1) * BLOCK_BYTES and block * BLOCK_BYTES < at + each.weights.nbytes
            for _, at, each in self.loads.values()
        )

    def move(self, moves):
        for move in moves:
            if isinstance(move, Evict):
                del self.loads[move.slot]
                continue
            assert move.slot not in self.loads and move.offset % BANK_ALIGNMENT == 0
            self.loads[move.slot] = move
            taken = sorted((at, at + each.weights.nbytes) for _, at, each in self.loads.values())
            edges = [self.size - BUDGET, *(edge for extent in taken for edge in extent), self.size]
            assert edges == sorted(edges), "adapters overlap, or pass the budget"
            self.kv = {at: kv for at, kv in self.kv.items() if not self.under_an_adapter(at[0])}

    def launch(self, plan, fails=False):
        plan = pickle.loads(pickle.dumps(plan))
        self.move(plan.moves)
        output = StepOutput(out_of_memory="no room") if fails else self._compute(plan)
        self.move(plan.prefetches)
        return output

    def _compute(self, plan):
        spans = plan.spans
        assert all(slot in (BASE_SLOT, *self.loads) for slot in spans.slots), "an empty slot ran"
        digests = [None if s == BASE_SLOT else self.loads[s].adapter.digest for s in spans.slots]
        ids = iter(i if i >= 0 else self.sampled[-1 - i] for i in spans.token_ids.tolist())
        rows = [
            [(table[at // BLOCK], at % BLOCK) for at in range(cached + new)]
            for table, cached, new in zip(
                spans.block_tables.tolist(), spans.cached_lens, spans.query_lens, strict=True
            )
        ]
        assert not any(self.under_an_adapter(block) for places in rows for block, _ in places)
        writers = list(zip(digests, spans.rope_lengths.tolist(), strict=True))
        for places, cached, writer in zip(rows, spans.cached_lens, writers, strict=True):
            self.kv.update({place: (writer, next(ids)) for place in places[cached:]})
        for places, writer in zip(rows, writers, strict=True):
            assert {self.kv[place][0] for place in places} == {writer}, "another adapter's KV"
        self.contexts = [[self.kv[place][1] for place in places] for places in rows]
        if plan.sampling is None:
            return StepOutput(digests)
        self.sampled = [next_token(digests[i], self.contexts[i]) for i in plan.sampling.spans]
        return StepOutput(digests, samples=Samples(self.sampled, [0.0] * len(self.sampled), {}))


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        seats=st.integers(1, 4),
        tokens=st.integers(4, 12),
        chunked=st.booleans(),
        blocks=st.integers(8, 16),
        slots=st.integers(1, 3),
        rope=st.sampled_from(["fixed", "longrope", "dynamic"]),
    )
    def start(self, **sizes):
        self.scheduler, self.device = new_scheduler(**sizes), Device()
        # By each unfinished sequence, all the tokens that it must end with.
        self.expected = {}
        self.launched = deque()

    @rule(
        variant=st.sampled_from(VARIANTS),
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=9),
        new=st.integers(1, 7),
        copies=st.integers(1, 4),
    )
    def arrive(self, variant, prompt, new, copies):
        whole = list(prompt)
        for _ in range(new):
            whole.append(next_token(variant.digest, whole))
        for _ in range(copies):
            sequence = new_sequence(variant, prompt, new)
            self.expected[sequence] = whole
            self.scheduler.add(sequence)

    @precondition(lambda self: self.expected)
    @rule(which=st.integers(0, 50))
    def cancel(self, which):
        sequence = list(self.expected)[which % len(self.expected)]
        self.scheduler.finish(sequence)
        del self.expected[sequence]

    @rule(ahead=st.booleans())
    def fail_a_step(self, ahead):
        self.step(extra_steps=0, ahead=ahead, fails=True)

    @rule(extra_steps=st.integers(0, 3), ahead=st.booleans())
    def step(self, extra_steps, ahead, fails=False):
        for count in range(1 + extra_steps):
            plan = self.scheduler.schedule(admit=not (count and self.scheduler.only_decoding))
            # One row alone that runs out of memory would end the engine.
            failing = fails and plan is not None and len(plan.spans.slots) > 1
            if plan is not None:
                self.launched.append(self.device.launch(plan, failing))
            if plan is not None and not failing:
                wholes = [self.expected[each] for each in self.scheduler._planned[-1].sequences]
                for context, whole in zip(self.device.contexts, wholes, strict=True):
                    assert context == whole[: len(context)]
            while len(self.launched) > (ahead and plan is not None and not failing):
                for sequence in self.scheduler.update(self.launched.popleft()):
                    assert sequence.token_ids == self.expected.pop(sequence)
                    assert sequence.digest == sequence.variant.digest

    @invariant()
    def only_running_sequences_hold_anything(self):
        stats = self.scheduler.stats()
        running = [sequence for sequence in self.expected if sequence.seat is not None]
        assert stats.running + stats.waiting == len(self.expected)
        assert stats.leases == stats.running == len(running)
        assert stats.kv_blocks_used == len({b for s in running for b in s.blocks})

    @invariant()
    def leased_weights_stay_and_blocks_keep_to_one_adapter(self):
        owners = {}
        for sequence in self.expected:
            if sequence.seat is not None and sequence.variant is not BASE:
                held = self.device.loads.get(sequence.lease.slot)
                assert held and held.adapter.digest == sequence.variant.digest
            for block in sequence.blocks:
                assert owners.setdefault(block, sequence.variant) is sequence.variant

    def teardown(self):
        for _ in range(30 * len(getattr(self, "expected", ()))):
            if self.expected:
                self.step(0, ahead=True)
        assert not getattr(self, "expected", ()), "work is waiting, and is never done"


class BorrowingMachine(SchedulerMachine):
    @initialize(
        seats=st.integers(3, 8),
        tokens=st.integers(8, 24),
        chunked=st.booleans(),
        blocks=st.integers(8, 10),
        slots=st.integers(1, 3),
        rope=st.sampled_from(["fixed", "longrope", "dynamic"]),
        first=st.lists(st.lists(st.integers(0, 1), min_size=5, max_size=9), max_size=5),
    )
    def start(self, first, **sizes):
        self.scheduler, size = borrowing_scheduler(**sizes)
        self.device, self.expected, self.launched = Device(size), {}, deque()
        for prompt in first:  # These spread into the adapters' room.
            self.arrive(BASE, prompt, new=7, copies=1)
        self.step(extra_steps=1, ahead=True)


TestScheduler = SchedulerMachine.TestCase
TestBorrowing = BorrowingMachine.TestCase
TestScheduler.settings = settings(
    max_examples=150, stateful_step_count=40, derandomize=True, deadline=None, database=None
)
TestBorrowing.settings = settings(TestScheduler.settings, max_examples=80, stateful_step_count=20)


def test_a_rare_adapter_is_served_while_a_popular_one_keeps_arriving():
    scheduler, device = new_scheduler(4, 64, chunked=True, blocks=64, slots=1), Device()
    rare = new_sequence(VARIANTS[2], [1], 3)
    for step in range(60):
        scheduler.add(new_sequence(VARIANTS[1], [0], 3))
        if step == 3:
            scheduler.add(rare)
        scheduler.update(device.launch(scheduler.schedule()))
    assert rare.finished, "the rare adapter starved"


def test_a_step_that_ran_on_other_weights_gives_no_result():
    scheduler = new_scheduler(4, 64, chunked=True, blocks=64, slots=1)
    scheduler.add(new_sequence(VARIANTS[1], [0], 1))
    output = Device().launch(scheduler.schedule())
    output.digests = [None]
    with pytest.raises(RuntimeError, match="other weights"):
        scheduler.update(output)


def test_pooled_prompts_are_cancelled_or_tried_again_wherever_they_are():
    slots = AdapterSlots(2, BUDGET)
    scheduler, device = PoolingScheduler(StepLimits(4, 8, False), slots, None, RopeRule()), Device()
    sequences = [Sequence(VARIANTS[i % 4], [i, i], 2, None, Pooling()) for i in range(16)]
    for sequence in sequences:
        scheduler.add(sequence)

    def launch(fails=False):
        """A prompt's result is its first token."""
        plan = scheduler.schedule()
        device.move(plan.moves)
        digests = [device.loads[s].adapter.digest if s >= 0 else None for s in plan.spans.slots]
        device.move(plan.prefetches)
        output = StepOutput(digests, pooled=plan.spans.token_ids[::2].tolist())
        return StepOutput(out_of_memory="no room") if fails else output

    first, second = launch(), launch(fails=True)
    cancelled = [sequences[i] for i in (0, 1, 3)]  # In either step, and waiting.
    for sequence in cancelled:
        scheduler.finish(sequence)
    ended = scheduler.update(first) + scheduler.update(second)
    scheduler.finish(sequences[5])  # It waits to be tried again.
    while scheduler.has_work:
        ended += scheduler.update(launch())
    assert sorted(each.pooled for each in ended) == [2, 4, *range(6, 16)]
    assert all(
        (each.pooled, each.digest) == (each.token_ids[0], each.variant.digest) for each in ended
    )
    assert (slots.leases, scheduler.stats().prompt_tokens) == (0, 2 * 15)


def test_leased_weights_are_never_evicted_and_freed_room_joins_up():
    slots, (_, one, two, three, _, five) = AdapterSlots(8, BUDGET), VARIANTS
    leases = [slots.acquire(adapter) for adapter in (two, one, three)]
    assert [move.offset // BANK_ALIGNMENT for move in slots.take_moves()] == [0, 2, 3]
    assert slots.acquire(five) is None and not slots.take_moves()
    slots.release(leases[1])
    slots.release(leases[2])
    lease = slots.acquire(five)
    assert slots.take_moves() == [Evict(1), Evict(2), Load(lease.slot, 2 * BANK_ALIGNMENT, five)]
    assert slots.is_resident(two) and slots.bytes == 7 * BANK_ALIGNMENT


@pytest.mark.parametrize("task", ["generate", "embed"])
def test_first_come_is_first_served_whatever_is_on_the_device(task):
    limits, slots = StepLimits(2, 12, True, in_order=True), AdapterSlots(1, BUDGET)
    if task == "generate":
        scheduler = new_scheduler(2, 12, True, 16, 1, in_order=True)
    else:
        scheduler = PoolingScheduler(limits, slots, None, RopeRule("fixed"))
    variants = np.random.default_rng(0).choice(np.array(VARIANTS[:3], object), 40)
    sequences = [new_sequence(variant, [1, 0], 2) for variant in variants]
    for number, sequence in reversed(list(enumerate(sequences))):
        sequence.arrival = number
        scheduler.add(sequence)
    device, started = Device(), 0
    while scheduler.has_work:
        if plan := scheduler.schedule():
            admitted = [each.cached_tokens is not None for each in sequences]
            assert admitted == sorted(admitted, reverse=True)
            started = sum(admitted)
            if task == "generate":
                scheduler.update(device.launch(plan))
                continue
            device.move(plan.moves)
            slots_run = plan.spans.slots.tolist()
            digests = [
                device.loads[s].adapter.digest if s != BASE_SLOT else None for s in slots_run
            ]
            device.move(plan.prefetches)
            scheduler.update(StepOutput(digests, pooled=[0] * len(digests)))
    assert started == len(sequences)
