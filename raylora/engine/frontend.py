"""What `LLM` and `AsyncLLM` have beside their requests: health, live adapters and sleep."""

import asyncio
import os
import weakref
from collections.abc import Iterable
from typing import Any, Self

from raylora.adapters.sources.live import LiveAdapters, check_name, live_request, snapshot
from raylora.config import EngineConfig
from raylora.engine.build import build_engine
from raylora.engine.control import EngineControl
from raylora.errors import EngineDeadError
from raylora.kernels.openmp import dismiss_team
from raylora.outputs import EngineStats
from raylora.requests import LoRARequest


class Frontend:
    def __init__(
        self, model: str | os.PathLike[str], task_type: str = "generate", **engine_kwargs: Any
    ) -> None:
        self._start(EngineConfig.from_kwargs(model, task_type, engine_kwargs))

    def _start(self, config: EngineConfig, live: LiveAdapters | None = None) -> None:
        self._engine, blueprint = build_engine(config, live or LiveAdapters())
        self._control = EngineControl(self._engine, blueprint)
        # Also runs at exit, where a daemon thread that is still inside torch would abort Python.
        self._finalizer = weakref.finalize(self, self._engine.shutdown)

    @property
    def is_multimodal(self) -> bool:
        """Whether the checkpoint has towers, for images or for anything else."""
        return self._engine.is_multimodal

    @property
    def takes_images(self) -> bool:
        return self._engine.workers.images.refusal is None

    @property
    def errored(self) -> bool:
        """Whether the engine has died or been shut down. It takes no lock."""
        return self._engine.death is not None

    @property
    def dead_error(self) -> EngineDeadError | None:
        """Why, as a new error to raise. None while the engine lives."""
        try:
            self._engine.check_health()
        except EngineDeadError as error:
            return error
        return None

    @property
    def max_model_len(self) -> int:
        return self._engine.sizes.max_model_len

    @property
    def model_folder(self) -> str:
        """Where the base's files are on this machine."""
        return self._engine.model_folder

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def shutdown(self) -> None:
        """Free everything. Requests that have not finished fail with EngineDeadError."""
        self._finalizer()
        self._engine.live.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def _load_adapter(self, name: str, weights: Any, config: Any) -> LoRARequest:
        self._engine.check_health()
        check_name(name)
        try:
            files = snapshot(weights, config, name)
        finally:
            dismiss_team()
        self._control.load_adapter(name, files)
        return live_request(name, files)


class BlockingFrontend(Frontend):
    def check_health(self) -> None:
        """Raises EngineDeadError, with the cause, if the engine has died or been shut down."""
        self._engine.check_health()

    def load_adapter(self, name: str, weights: Any, config: Any = None) -> LoRARequest:
        """Copies a PEFT model's adapter, or a state dict with its config, as `name`'s version.

        Rows that were already submitted finish on their version. An adapter that cannot run raises
        AdapterError here, and replaces nothing.
        """
        return self._load_adapter(name, weights, config)

    def unload_adapter(self, request: LoRARequest | str) -> None:
        """Frees what `load_adapter` loaded, once the rows already submitted have finished."""
        self._engine.live.unload(request)

    def sleep(self, level: int = 1, mode: str = "wait") -> None:
        """Lets the rows in flight finish, then frees the weights, the caches and the graphs.

        vLLM's levels 1 and 2 are the same here: waking reads the base from its files again.
        """
        self._control.sleep(level, mode)

    def wake_up(self, tags: Iterable[str] | None = None) -> None:
        """With vLLM's `tags`, it wakes at the call that completes "weights" and "kv_cache".

        If the memory is still taken it raises ConfigError, stays asleep, and can be called again.
        """
        self._control.wake_up(tags)

    def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """No later request reuses what was computed before now. Running ones need no reset."""
        self._engine.loop.reset_prefix_cache()
        return True

    def reset_mm_cache(self) -> None:
        """Frees the encoded images that no row is using."""
        self._engine.workers.images.clear()


class AsyncFrontend(Frontend):
    """As `BlockingFrontend`. Whatever takes time runs on a thread, and ends even if cancelled."""

    async def check_health(self) -> None:
        self._engine.check_health()

    async def load_adapter(self, name: str, weights: Any, config: Any = None) -> LoRARequest:
        await _after_earlier_tasks()
        return await asyncio.to_thread(self._load_adapter, name, weights, config)

    async def unload_adapter(self, request: LoRARequest | str) -> None:
        await _after_earlier_tasks()
        await asyncio.to_thread(self._engine.live.unload, request)

    async def sleep(self, level: int = 1, mode: str = "wait") -> None:
        await _after_earlier_tasks()
        await asyncio.to_thread(self._control.sleep, level, mode)

    async def wake_up(self, tags: Iterable[str] | None = None) -> None:
        await asyncio.to_thread(self._control.wake_up, tags)

    async def is_sleeping(self) -> bool:
        return self._engine.is_sleeping

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        self._engine.loop.reset_prefix_cache()
        return True

    async def reset_mm_cache(self) -> None:
        self._engine.workers.images.clear()


async def _after_earlier_tasks() -> None:
    """A task that has been created but has not started gets to submit its request first."""
    await asyncio.sleep(0)
