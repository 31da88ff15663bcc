"""A pool's actors: starting them, replacing those that Ray gave up on, and ending them."""

from collections.abc import Callable
from contextlib import suppress

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayActorError

from raylora.errors import EngineDeadError
from raylora.pipeline.faults import cause_of
from raylora.pipeline.pool.dispatch import roll_call


class Members:
    def __init__(self, start: Callable[[], ActorHandle]) -> None:
        self._start = start
        # Those that have been up. One may be restarting now.
        self.started: list[ActorHandle] = []
        # By a call that ends when the actor is up. It may wait for a node for good.
        self._starting: dict[ray.ObjectRef, ActorHandle] = {}

    def muster(self, at_least: int, size: int) -> list[ActorHandle]:
        """Asks Ray for `size` actors and waits until `at_least` have started. Gives those up."""
        while self._admit_one(timeout=0):
            pass
        load, dead = roll_call(self.started)
        self.started = [actor for actor in self.started if actor not in dead]
        while len(self.started) + len(self._starting) < size:
            actor = self._start()
            self._starting[actor.unfinished_rows.remote()] = actor
        up = list(load)
        while len(self.started) < at_least:
            up += self._admit_one(timeout=None)
        return up

    def kill(self) -> None:
        actors = [*self.started, *self._starting.values()]
        self.started, self._starting = [], {}
        for actor in actors:
            ray.kill(actor)
        # `ray.kill` only asks. What the actors hold is free once a call to them fails.
        for actor in actors:
            with suppress(RayActorError):
                while True:
                    ray.get(actor.unfinished_rows.options(max_task_retries=0).remote())

    def _admit_one(self, timeout: float | None) -> list[ActorHandle]:
        for answer in ray.wait(list(self._starting), timeout=timeout)[0] if self._starting else ():
            actor = self._starting.pop(answer)
            try:
                ray.get(answer)
            except RayActorError as error:
                raise cause_of(error) or EngineDeadError(
                    f"an engine of the pool could not start: {error}"
                ) from error
            self.started.append(actor)
            return [actor]
        return []
