"""What `LLM` and `AsyncLLM` have beside their requests: start-up, health and live adapters."""

import asyncio
import os
import weakref
from typing import Any, Self

from raylora.adapters.sources.live import LiveAdapters, check_name, live_request, snapshot
from raylora.config import EngineConfig
from raylora.engine.build import build_engine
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
        self._engine = build_engine(config, live)
        # Also runs at exit, where a daemon thread that is still inside torch would abort Python.
        self._finalizer = weakref.finalize(self, self._engine.shutdown)

    @property
    def is_multimodal(self) -> bool:
        """Whether the checkpoint has towers. Only its text model runs."""
        return self._engine.is_multimodal

    @property
    def errored(self) -> bool:
        """Whether the engine has died or been shut down. It takes no lock."""
        return self._engine.death is not None

    @property
    def dead_error(self) -> EngineDeadError | None:
        """Why, as a new error to raise. None while the engine lives."""
        if (death := self._engine.death) is None:
            return None
        error = EngineDeadError(str(death))
        error.__cause__ = death.__cause__
        return error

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

    def _check_health(self) -> None:
        if (error := self.dead_error) is not None:
            raise error

    def _load_adapter(self, name: str, weights: Any, config: Any) -> LoRARequest:
        self._check_health()
        check_name(name)
        try:
            files = snapshot(weights, config, name)
        finally:
            dismiss_team()
        self._engine.load_adapter(name, files)
        return live_request(name, files)


class BlockingFrontend(Frontend):
    def check_health(self) -> None:
        """Raises EngineDeadError, with the cause, if the engine has died or been shut down."""
        self._check_health()

    def load_adapter(self, name: str, weights: Any, config: Any = None) -> LoRARequest:
        """Copies a PEFT model's adapter, or a state dict with its config, as `name`'s version.

        Rows that were already submitted finish on their version. An adapter that cannot run raises
        AdapterError here, and replaces nothing.
        """
        return self._load_adapter(name, weights, config)

    def unload_adapter(self, request: LoRARequest | str) -> None:
        """Frees what `load_adapter` loaded, once the rows already submitted have finished."""
        self._engine.live.unload(request)


class AsyncFrontend(Frontend):
    """As `BlockingFrontend`. Whatever takes time runs on a thread, and ends even if cancelled."""

    async def check_health(self) -> None:
        self._check_health()

    async def load_adapter(self, name: str, weights: Any, config: Any = None) -> LoRARequest:
        await _after_earlier_tasks()
        return await asyncio.to_thread(self._load_adapter, name, weights, config)

    async def unload_adapter(self, request: LoRARequest | str) -> None:
        await _after_earlier_tasks()
        await asyncio.to_thread(self._engine.live.unload, request)


async def _after_earlier_tasks() -> None:
    """A task that has been created but has not started gets to submit its request first."""
    await asyncio.sleep(0)
