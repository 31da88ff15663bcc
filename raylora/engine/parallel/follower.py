"""A rank other than 0. It loads its shard, and runs the plans that it is sent."""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import torch

from raylora.adapters.adapter import Adapter
from raylora.adapters.build import row_lengths
from raylora.config import EngineConfig
from raylora.engine.device import give_back_memory
from raylora.engine.execution.runner import Runner
from raylora.engine.parallel.group import RankGroup
from raylora.engine.parallel.link import Link
from raylora.engine.plan import Evict, Load, StepPlan
from raylora.engine.start_up import Decisions, describe_rank, load_model
from raylora.errors import error_text
from raylora.host import keep_thread_on
from raylora.kernels.openmp import dismiss_team
from raylora.kernels.transfer import OnStream, beside_the_steps


class LoadShard(NamedTuple):
    """A `Load` as it is sent. The shard has come before it, under this key."""

    slot: int
    offset: int
    key: int


class Follower:
    """Rank 0 sends one of its methods, with the arguments."""

    runner: Runner
    _on_stream: OnStream

    def __init__(self, group: RankGroup, device: torch.device) -> None:
        self.group = group
        self._device = device
        self.shards: dict[int, Adapter] = {}

    # Commands, which rank 0 carries out at the same time on its own shard.

    def load(self, config: EngineConfig, folder: str, decided: Decisions | None) -> None:
        assert config.num_threads is not None
        torch.set_num_threads(config.num_threads)
        self.group.configure(config)
        keep_thread_on(self.group.cores)
        description = describe_rank(config, folder, self.group.rank)
        config = replace(config, device=str(self._device))
        model, heads, graphs, _ = load_model(config, description, self.group, decided)
        self.runner = Runner(model, heads, graphs, config.logprobs_mode)
        self._on_stream = beside_the_steps(self._device)

    def unload(self) -> None:
        vars(self).pop("runner", None)
        self.shards.clear()
        give_back_memory()

    @torch.inference_mode()
    def launch(self, plan: StepPlan) -> None:
        moves, prefetches = self._moves(plan.moves), self._moves(plan.prefetches)
        self.runner.launch(replace(plan, moves=moves, prefetches=prefetches))

    @torch.inference_mode()
    def evict(self, moves: list[Any]) -> None:
        self.runner.evict(self._moves(moves))

    def _moves(self, moves: list[Any]) -> list[Load | Evict]:
        return [
            Load(m.slot, m.offset, self.shards[m.key]) if isinstance(m, LoadShard) else m
            for m in moves
        ]

    # Questions, which are answered beside the steps while rank 0 loads an adapter.

    def keep(self, key: int, shard: Adapter) -> str:
        self.shards[key] = shard
        return shard.digest

    def base_tensor(self, module: str, parameter: str) -> torch.Tensor:
        with self._reading_the_base():
            return self.runner.model.base_tensor(module, parameter).to("cpu", copy=True)

    def row_lengths(self, module: str, *lora: Any) -> torch.Tensor:
        with self._reading_the_base():
            return row_lengths(self.runner.model.base_tensor(module, "weight"), *lora)

    @contextmanager
    def _reading_the_base(self) -> Iterator[None]:
        with self._on_stream():
            yield
        dismiss_team()

    def forget(self, keys: list[int]) -> None:
        for key in keys:
            self.shards.pop(key, None)


def follow(rank: str, size: str, device_name: str, *sockets: str) -> NoReturn:
    logging.getLogger("raylora").setLevel(logging.ERROR)  # Rank 0 says the same.
    commands, questions = (Link(Connection(int(each)), _leave) for each in sockets)
    if (device := torch.device(device_name)).type == "cuda":
        torch.cuda.set_device(device)
    follower = Follower(RankGroup(int(rank), int(size), device, [commands]), device)
    threading.Thread(target=_answer, args=(follower, questions), daemon=True).start()
    while True:
        command, arguments, dropped = commands.receive()
        # Rank 0 gets the same error, and decides what comes of it.
        with suppress(Exception), follower.group.together():
            follower.forget(dropped)
            command(follower, *arguments)


def _answer(follower: Follower, link: Link) -> None:
    while True:
        try:
            question, arguments, dropped = link.receive()
            follower.forget(dropped)
            link.send((question(follower, *arguments), None))
        except Exception as error:
            link.send((None, error_text(error)))
        arguments = None  # It may be a shard that is about to be dropped.


def _leave(_: Exception) -> NoReturn:
    """Rank 0 is gone, or another rank and so the engine."""
    os._exit(0)
