"""What rank 0 does beyond running its shard: it sends out each adapter's shards, and each plan."""

import itertools
import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from raylora.adapters.adapter import Adapter
from raylora.adapters.build import row_lengths
from raylora.adapters.files import VOCABULARY_FILES
from raylora.engine.execution.runner import Runner, StepHandle
from raylora.engine.parallel.follower import Follower, LoadShard
from raylora.engine.parallel.ranks import Ranks
from raylora.engine.plan import Evict, Load, SamplingPlan, StepOutput, StepPlan
from raylora.errors import RankError
from raylora.host import keep_thread_on
from raylora.model.description import ModelDescription
from raylora.model.packed import PackedModel
from raylora.model.sharding.adapters import shard_of

# No head reads these, and they may be larger than the weights.
_ONLY_FOR_TEXT = (*VOCABULARY_FILES, "merges.txt")
_KEYS = itertools.count()


def cut_adapter(whole: Adapter, model: ModelDescription) -> list[Adapter]:
    """By rank. The scheduler knows only the first, so that one takes the room of the largest."""
    if (size := model.sharding.size) == 1:
        return [whole]
    first, *others = (shard_of(whole, model.layout, model.sharding, rank) for rank in range(size))
    files = {name: data for name, data in whole.side_files.items() if name not in _ONLY_FOR_TEXT}
    if (missing := max(len(each.weights) for each in others) - len(first.weights)) > 0:
        first = replace(first, weights=F.pad(first.weights, (0, missing)))
    first = replace(first, other_shards_bytes=sum(each.weights.nbytes for each in others))
    return [first, *(replace(each, side_files=files, tower=None) for each in others)]


def unload_others(ranks: Ranks) -> None:
    """If a rank is lost, the engine is told."""
    with suppress(RankError), ranks.doing("loading", Follower.unload):
        pass


class Shards:
    """An adapter is read and built once, here. Each rank then keeps its own shard of it."""

    def __init__(self, model: PackedModel, ranks: Ranks) -> None:
        self._model = model
        self._cuts = model.description.sharding.cuts
        self._ranks = ranks
        self._keys: weakref.WeakKeyDictionary[Adapter, int] = weakref.WeakKeyDictionary()

    def base_tensor(self, module: str, parameter: str) -> torch.Tensor:
        """Whole, for the few adapters that are compared with it or merged into it."""
        own, cut = self._model.base_tensor(module, parameter), self._cuts.get(module)
        if cut is None or (cut.of_inputs and parameter == "bias"):
            return own
        same = [(module, parameter)] * len(self._ranks.others)
        parts = [own.cpu(), *self._ranks.ask(Follower.base_tensor, same)]
        return cut.join(parts, axis=int(cut.of_inputs))

    def row_lengths(
        self, module: str, a: torch.Tensor, b: torch.Tensor, scale: float
    ) -> torch.Tensor:
        """For DoRA. Each rank measures its own part, so no weight moves."""
        weight, cut = self._model.base_tensor(module, "weight"), self._cuts.get(module)
        if cut is None:
            return row_lengths(weight, a, b, scale)
        own, *others = (
            (cut.take(a, 1, rank), b.clone())
            if cut.of_inputs
            else (a.clone(), cut.take(b, 0, rank))
            for rank in range(len(cut.spans))
        )
        answers = self._ranks.ask(Follower.row_lengths, [(module, *ab, scale) for ab in others])
        parts = [row_lengths(weight, *own, scale), *answers]
        return torch.stack(parts).norm(dim=0) if cut.of_inputs else cut.join(parts, 0)

    def hand_out(self, own: Adapter, others: list[Adapter]) -> None:
        """The other ranks keep their shards for as long as this process keeps `own`."""
        key = self._keys[own] = next(_KEYS)
        weakref.finalize(own, self._ranks.dropped.append, key).atexit = False
        if set(self._ranks.ask(Follower.keep, [(key, each) for each in others])) != {own.digest}:
            raise RuntimeError("the engine's ranks disagree on its digest")

    def by_key(self, moves: list[Load | Evict]) -> list[Any]:
        return [
            LoadShard(m.slot, m.offset, self._keys[m.adapter]) if isinstance(m, Load) else m
            for m in moves
        ]


class LeadRunner(Runner):
    def __init__(self, ranks: Ranks, shards: Shards, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._ranks = ranks
        self._shards = shards

    def take_thread(self, threads: int) -> None:
        keep_thread_on(self._ranks.group.cores)
        super().take_thread(threads)

    def launch(self, plan: StepPlan) -> StepHandle:
        with self._ranks.doing("stepping", Follower.launch, self._as_sent(plan)):
            handle = super().launch(plan)

        def read() -> StepOutput:
            with self._ranks.watching("stepping"):
                return handle.read()

        return handle._replace(read=read)

    def evict(self, moves: list[Load | Evict]) -> None:
        with self._ranks.doing("stepping", Follower.evict, self._shards.by_key(moves)):
            super().evict(moves)

    def _as_sent(self, plan: StepPlan) -> StepPlan:
        """Only rank 0 samples, so masks and penalties stay here."""
        by_key, sampling = self._shards.by_key, plan.sampling
        return replace(
            plan,
            moves=by_key(plan.moves),
            prefetches=by_key(plan.prefetches),
            sampling=sampling and SamplingPlan(sampling.spans, sampling.params, sampling.positions),
        )
