"""Sends calls to whichever of a pool's engines are up and have least to do."""

import math
import random
import uuid
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import pyarrow as pa
import ray
from ray.actor import ActorHandle
from ray.exceptions import RayActorError

from raylora.errors import EngineDeadError
from raylora.pipeline.faults import cause_of
from raylora.pipeline.pool.versions import Manifest

# Engines that take longer are restarting, or too busy to be chosen.
_ANSWER_SECONDS = 0.5


class RollCall(NamedTuple):
    unfinished_rows: dict[ActorHandle, int]
    # Those that Ray will not restart.
    dead: dict[ActorHandle, RayActorError]


def roll_call(actors: Sequence[ActorHandle], patience: float = _ANSWER_SECONDS) -> RollCall:
    """Waits until one of them is up, or all are dead, and then `patience` seconds for the rest."""
    asked = {actor.unfinished_rows.remote(): actor for actor in actors}
    found = RollCall({}, {})

    def hear(count: int, timeout: float | None) -> None:
        for answer in ray.wait(list(asked), num_returns=count, timeout=timeout)[0]:
            actor = asked.pop(answer)
            try:
                found.unfinished_rows[actor] = ray.get(answer)
            except RayActorError as error:
                found.dead[actor] = error

    while asked and not found.unfinished_rows:
        hear(1, None)
    if asked:
        hear(len(asked), patience)
    return found


def share_out(
    actors: Sequence[ActorHandle], method: str, calls: Sequence[tuple[Any, ...]], rows: int
) -> Generator[Any, None, None]:
    """Each call's result, in order. All run at once; `rows` is the size of one.

    A call whose engine dies is sent again. The engines count that, and refuse one that recurs.
    """
    mark = uuid.uuid4().hex[:8]
    unsent, results = list(range(len(calls))), dict[int, Any]()
    running: dict[ray.ObjectRef, int] = {}
    try:
        for wanted in range(len(calls)):
            while wanted not in results:
                load = _load_of(actors) if unsent else {}
                for index in unsent:
                    actor = min(load, key=load.__getitem__)
                    load[actor] += rows
                    # Ray's own retry would wait for this actor, whose node may be gone for good.
                    once = getattr(actor, method).options(max_task_retries=0)
                    running[once.remote(f"{mark}-{index}", *calls[index])] = index
                unsent.clear()
                (ended,), _ = ray.wait(list(running))
                index = running.pop(ended)
                try:
                    results[index] = ray.get(ended)
                except RayActorError:
                    unsent.append(index)
            yield results.pop(wanted)
    finally:
        for call in running:
            ray.cancel(call)


def _load_of(actors: Sequence[ActorHandle]) -> dict[ActorHandle, int]:
    """In no order, so that senders who ask at the same moment choose differently."""
    load, dead = roll_call(actors)
    if not load:
        causes = filter(None, map(cause_of, dead.values()))
        raise next(causes, None) or EngineDeadError(
            "the EnginePool's engines are gone: it was shut down, or they were killed with "
            "ray.kill. A Dataset is lazy, so take, write or materialize it while the pool is open"
        )
    return dict(random.sample(list(load.items()), len(load)))


class Route(NamedTuple):
    """What a Dataset keeps of the pool, from the moment of `infer`."""

    actors: Sequence[ActorHandle]
    manifest: Manifest
    batch_size: int


def engine_pool(block: pa.Table, route: Route) -> Iterator[Any]:
    """A Ray Data task. Ray may run it again, and then counts on the same order of results."""
    # A round of rollouts may be less than a batch for each engine.
    size = max(1, min(route.batch_size, math.ceil(len(block) / len(route.actors))))
    calls = [(route.manifest, block.slice(start, size)) for start in range(0, len(block), size)]
    with closing(share_out(route.actors, "run", calls, size)) as results:
        yield from results
