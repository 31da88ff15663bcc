"""`EnginePool`, as its owner's process sees it."""

import itertools
import math
import os
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import ray
from ray.actor import ActorHandle
from ray.data import DataContext, Dataset, TaskPoolStrategy

from raylora.adapters.naming import name_in
from raylora.adapters.sources.live import check_name, is_live, live_request, snapshot
from raylora.errors import AdapterError, EngineDeadError
from raylora.outputs import EngineStats
from raylora.pipeline import ray_internals
from raylora.pipeline.actor_plan import actor_options, place, plan_actors
from raylora.pipeline.faults import cause_of
from raylora.pipeline.infer import check_input, grouped
from raylora.pipeline.pacing import hasten
from raylora.pipeline.placement import beside_others
from raylora.pipeline.pool.actor import PoolActor
from raylora.pipeline.pool.dispatch import Route, engine_pool, roll_call, share_out
from raylora.pipeline.pool.members import Members
from raylora.pipeline.pool.versions import FormerVersions, Manifest, Version
from raylora.pipeline.relay import collect_logs, relay_logs
from raylora.pipeline.settings import read_arguments
from raylora.requests import LoRARequest
from raylora.stage.rows import RowReader

# While one task waits for its last rows, the other's keep the engine full. Each is a process.
_TASKS_PER_ACTOR = 2
# Batches that wait for their turn count too, and must never hold up a roll call.
_MAX_CALLS = 100_000
# A busy engine must not be taken for one that is down: its memory would still be in use.
_CONTROL_PATIENCE_SECONDS = 10.0


class EnginePool:
    """Engines that stay up between calls of `infer`, and take adapters from memory.

    It has `raylora.infer`'s arguments, and returns once the engines have loaded the model.
    docs/engine-pool.md says more. Any thread may use it.
    """

    _actor_class = PoolActor

    def __init__(
        self,
        model: str | os.PathLike[str],
        concurrency: int | tuple[int, int] | None = None,
        **arguments: Any,
    ) -> None:
        stage, pipeline = read_arguments(model, concurrency=concurrency, **arguments)
        self._stage, self._pipeline, self._plan = stage, pipeline, plan_actors(stage, pipeline)
        placement = beside_others(self._plan.placement, ray.available_resources())
        context = DataContext.get_current().copy()
        relay_logs(context)
        actor = ray.remote(self._actor_class).options(
            **actor_options(placement, pipeline),
            max_restarts=-1,
            max_task_retries=-1,
            max_concurrency=_MAX_CALLS,
        )
        fixed = (vars(stage), placement, pipeline.max_batch_retries, self._plan.calls, context)
        self._members = Members(partial(actor.remote, *fixed))
        self._manifest, self._numbers = Manifest(), itertools.count(1)
        self._former = FormerVersions()
        self._lock, self._is_open = threading.RLock(), True
        try:
            self._members.muster(placement.min_actors, placement.max_actors or placement.min_actors)
        except BaseException:
            self.shutdown()
            raise
        collect_logs()

    def infer(self, ds: Dataset) -> Dataset:
        """As `raylora.infer`. Whenever it runs, it has the adapters that are loaded now."""
        stage, pipeline, plan = self._stage, self._pipeline, self._plan
        with self._lock:
            manifest = self._manifest
            check_input(ds, RowReader(stage).with_adapters(manifest.versions))
            if name_in(stage.default_adapter) not in manifest.versions:
                stage.check_default_adapter(remote=False)
            self._engines()
            route = Route(tuple(self._members.started), manifest, plan.batch_size)
        relay_logs(ds.context)
        hasten(ds.context)
        # Ray warns of a job that has fewer blocks than it may have tasks. Here that is no loss.
        warnings.filterwarnings(
            "ignore", r"The maximum number of concurrent tasks .*\(engine_pool\)"
        )
        in_flight = pipeline.max_tasks_in_flight_per_actor or _TASKS_PER_ACTOR * plan.calls
        rows = plan.batch_size * math.ceil(in_flight / _TASKS_PER_ACTOR)
        # Each further step costs a task for each block, and `from_items` makes a block of each row.
        if pipeline.group_by_adapter or (ray_internals.known_row_count(ds) or math.inf) > rows:
            ds = grouped(ds, pipeline.group_by_adapter, plan.rows_seen_whole)
            ds = ds.repartition(target_num_rows_per_block=rows)
        return ds.map_batches(
            engine_pool,
            fn_args=(route,),
            batch_size=rows,
            batch_format="pyarrow",
            compute=TaskPoolStrategy(min(in_flight, _TASKS_PER_ACTOR) * len(route.actors)),
            # They only wait for the engines, and must run however full the cluster is.
            num_cpus=0,
        )

    def load_adapter(self, name: str, weights: Any, config: Any = None) -> LoRARequest:
        """From now on, `name` in a row's `model` means a copy of these weights.

        The arguments are those of `LLM.load_adapter`. An adapter that cannot run raises
        AdapterError here, and replaces nothing.
        """
        check_name(name)
        if name == os.fspath(self._stage.model):
            raise AdapterError(f"an adapter cannot be named {name!r}: that means the base model")
        files = snapshot(weights, config, name)
        size = sum(map(len, files.contents.values()))
        with self._lock:
            engines, version = self._engines(), Version(files.digest, size, ray.put(files))
            self._publish(engines, {**self._manifest.versions, name: version})
        return live_request(name, files)

    def unload_adapter(self, request: LoRARequest | str) -> None:
        """By name, or by what `load_adapter` returned. Datasets made earlier keep the adapter."""
        name = request.lora_name if isinstance(request, LoRARequest) else request
        check_name(name)
        with self._lock:
            engines, versions = self._engines(), dict(self._manifest.versions)
            version = versions.pop(name, None)
            if isinstance(request, LoRARequest) and is_live(request.lora_path):
                # As in an engine, a request for a former version leaves its successor alone.
                if version is None or not request.lora_path.endswith(version.digest):
                    return
            elif version is None:
                raise AdapterError("no adapter of that name is loaded").naming(name)
            self._publish(engines, versions)

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """As `LLM.sleep`, on every engine. The actors keep what Ray reserved for them."""
        self._control("sleep", level, mode)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self._control("wake_up", tags)

    def stats(self) -> list[EngineStats]:
        """Of each engine that is up, since it last started."""
        with self._lock:
            return ray.get([engine.stats.remote() for engine in self._engines()])

    def shutdown(self) -> None:
        """Ends the actors and lets go of the adapters. A Dataset that has yet to run will fail."""
        with self._lock:
            was_open, self._is_open, self._manifest = self._is_open, False, Manifest()
            if was_open and ray.is_initialized():
                self._members.kill()
                collect_logs()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _engines(self) -> list[ActorHandle]:
        """Those that are up, of which there is at least one."""
        if not (self._is_open and ray.is_initialized()):
            raise EngineDeadError("this EnginePool has been shut down, or its Ray has")
        size = self._plan.placement.max_actors
        # A pool that began before the cluster's workers takes in the nodes that have joined.
        size = size or place(self._stage, self._pipeline, joined=False).min_actors
        return self._members.muster(1, size)

    def _publish(self, engines: list[ActorHandle], versions: Mapping[str, Version]) -> None:
        """One engine checks the new manifest. The others get it while the caller goes on."""
        manifest = Manifest(next(self._numbers), versions)
        with _unwrapped():
            list(share_out(self._members.started, "update", [(manifest,)], 0))
        self._former.add(set(self._manifest.versions.values()) - set(versions.values()))
        self._manifest = manifest
        for engine in engines:
            engine.update.options(max_task_retries=0).remote(str(manifest.number), manifest)
        self._former.collect()

    def _control(self, method: str, *arguments: Any) -> None:
        """An engine that is restarting does it once it is up, and is not waited for."""
        with self._lock, _unwrapped():
            self._engines()
            call, actors = str(next(self._numbers)), self._members.started
            up = roll_call(actors, _CONTROL_PATIENCE_SECONDS).unfinished_rows
            sent = {actor: actor.control.remote(call, method, *arguments) for actor in actors}
            ray.get([sent[actor] for actor in up])


@contextmanager
def _unwrapped() -> Iterator[None]:
    """What engines raise and log in here reaches the caller as if they were in its process."""
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        raise cause_of(error) or error from None
    finally:
        collect_logs()
