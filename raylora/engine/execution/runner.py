"""Carries out a step's plan on the device. It knows nothing of requests or of the scheduler."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from hashlib import sha256
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from raylora.engine.execution.graphs import GraphRunner
from raylora.engine.execution.pooler import pool_step
from raylora.engine.plan import Evict, Load, PromptScoring, StepOutput, StepPlan, TokenScores
from raylora.engine.sampling.sampler import sample, score_tokens
from raylora.kernels.invariant_ops import torch_ops
from raylora.kernels.operands import BASE_SLOT
from raylora.kernels.transfer import upload
from raylora.model.heads.lm import LMHead
from raylora.model.heads.lookup import Heads
from raylora.model.packed import PackedModel
from raylora.model.step import Run, Spans

# Prompt logprobs take logits for at most this many (position, token) pairs at a time.
_PROMPT_LOGITS = 1 << 23


class StepHandle(NamedTuple):
    """A step that has been launched. Only `read` waits for the device."""

    read: Callable[[], StepOutput]
    # Whether the next step may be planned and launched before this one is read.
    allows_next: bool


class Runner:
    def __init__(
        self, model: PackedModel, heads: Heads, graphs: GraphRunner | None, logprobs_mode: str
    ) -> None:
        self.model = model
        self._heads = heads
        self._graphs = graphs
        self._logprobs_mode = logprobs_mode
        self._head_in: dict[int, Any] = {BASE_SLOT: heads.base.with_weights(model.slots[BASE_SLOT])}
        # The slots whose logits are not just the base's head on their rows' states.
        self._own_logits: set[int] = set()
        # A move stays here until it is done, so a step that fails loses none.
        self._moves: deque[Load | Evict] = deque()
        self._last_sampled = torch.empty(0)
        # The other ranks only give their columns of the logits.
        self._samples = model.group.rank == 0

    def take_thread(self, threads: int) -> None:
        """Prepares the calling thread to run the steps."""
        torch.set_num_threads(threads)
        if (device := self.model.kernels.device).type == "cuda":
            torch.cuda.set_device(device)

    def launch(self, plan: StepPlan) -> StepHandle:
        self._moves += plan.moves + plan.prefetches
        try:
            with self.model.group.together():
                self._move_adapters(leaving=len(plan.prefetches))
                read = self._compute(plan)
                self._move_adapters(leaving=0)
        except (RuntimeError, MemoryError, OSError) as error:
            if not is_out_of_memory(error):
                raise
            failure = StepOutput(out_of_memory=f"{type(error).__name__}: {error}")
            return StepHandle(lambda: failure, allows_next=False)
        return StepHandle(read, self.model.kernels.runs_ahead and not plan.read_at_once)

    def evict(self, moves: list[Load | Evict]) -> None:
        """Between steps. Behind a load, which may fail, they wait for the next step."""
        self._moves += moves
        if all(isinstance(move, Evict) for move in self._moves):
            self._move_adapters(leaving=0)

    def _move_adapters(self, leaving: int) -> None:
        while len(self._moves) > leaving:
            match self._moves[0]:
                case Load(slot, offset, adapter):
                    head = self._heads.on_device(adapter)
                    self.model.load(slot, offset, adapter)
                    self._head_in[slot] = head.with_weights(self.model.slots[slot])
                    if isinstance(head, LMHead) and not head.plain:
                        self._own_logits.add(slot)
                case Evict(slot):
                    self._own_logits.discard(slot)
                    self.model.evict(slot)
                    del self._head_in[slot]
            self._moves.popleft()

    def _compute(self, plan: StepPlan) -> Callable[[], StepOutput]:
        digests = [self.model.slots[slot].digest for slot in plan.spans.slots.tolist()]
        if (group := self.model.group).size > 1:
            group.agree(sha256(repr(digests).encode()).digest(), "the digests of a step's adapters")
        hidden, replayed = self._hidden(plan.spans)
        with torch_ops(self.model.kernels):
            read = self._run_heads(plan, hidden, StepOutput(digests, replayed))

        def read_within_ops() -> StepOutput:
            with torch_ops(self.model.kernels):  # A head's activation is applied on the host.
                return read()

        return read_within_ops if plan.pooling else read

    def _run_heads(
        self, plan: StepPlan, hidden: torch.Tensor, output: StepOutput
    ) -> Callable[[], StepOutput]:
        spans = plan.spans
        if plan.prompt_scoring:
            output.prompt_scores = self._score(plan.prompt_scoring, spans, hidden)
        if plan.pooling:
            pooled = pool_step(hidden, spans, plan.pooling, self._head_in)
            return lambda: replace(output, pooled=pooled())
        if plan.sampling is None:
            return lambda: output
        if len(plan.sampling.spans) < len(hidden):
            last_rows = np.cumsum(spans.query_lens)[plan.sampling.spans] - 1
            hidden = hidden[upload(last_rows, hidden.device)]
        logits = self._logits(hidden, spans.slots[plan.sampling.spans])
        if not self._samples:
            return lambda: output
        sampled = sample(logits, plan.sampling, self.model.kernels.draw, self._logprobs_mode)
        self._last_sampled = sampled.token_ids
        return lambda: replace(output, samples=sampled.read())

    def _hidden(self, spans: Spans) -> tuple[torch.Tensor, bool]:
        """The tokens' states, and whether a graph gave them."""
        token_ids = self._token_ids(spans)
        if self._graphs and (replayed := self._graphs.replay(spans, token_ids)) is not None:
            return replayed, True
        return self.model.forward(spans, token_ids), False

    def _token_ids(self, spans: Spans) -> torch.Tensor | None:
        """The step's tokens with those in flight filled in on the device, if it has any."""
        if spans.token_ids.min() >= 0:
            return None
        marked = upload(spans.token_ids, self.model.kernels.device)
        if not self._samples:
            return self.model.group.all_reduce(torch.zeros_like(marked))
        ids = torch.where(marked < 0, self._last_sampled[(-1 - marked).clamp(min=0)], marked)
        return self.model.group.all_reduce(ids)

    def _logits(self, hidden: torch.Tensor, slots: np.ndarray) -> torch.Tensor:
        head: LMHead = self._heads.base
        if not self._own_logits:
            return head.logits(hidden, [Run(0, len(slots), BASE_SLOT, self.model.slots[BASE_SLOT])])
        slots = np.where(np.isin(slots, [*self._own_logits]), slots, BASE_SLOT)
        return head.logits(hidden, self.model.runs(slots))

    def _score(
        self, asked: list[PromptScoring], spans: Spans, hidden: torch.Tensor
    ) -> list[list[TokenScores]]:
        """Logits for the scored positions alone, and for all spans in one pass over the head."""
        counts = [len(each.token_ids) for each in asked]
        rows = np.concatenate([each.first + np.arange(len(each.token_ids)) for each in asked])
        slots = np.repeat(*spans.pieces())[rows]
        vocab_size = max(self.model.slots[slot].vocab_size for slot in np.unique(slots))
        stride = max(1, _PROMPT_LOGITS // vocab_size)
        actual = [token for each in asked for token in each.token_ids]
        tops = np.repeat([each.top for each in asked], counts)
        scores: list[TokenScores] = []
        for part in (slice(start, start + stride) for start in range(0, len(rows), stride)):
            logits = self._logits(hidden[upload(rows[part], hidden.device)], slots[part])
            if self._samples:
                scores += score_tokens(logits, actual[part], int(tops[part].max()))
        in_order = iter(scores)
        return [list(islice(in_order, count)) for count in counts]


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU allocator, cuBLAS and the CUDA driver raise a plain RuntimeError; mmap, an OSError.
    phrases = ("allocate memory", "ALLOC_FAILED", "out of memory")
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or any(phrase in str(error) for phrase in phrases)
