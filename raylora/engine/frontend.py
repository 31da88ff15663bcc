"""What `LLM` and `AsyncLLM` have in common: an engine, and its lifetime."""

import os
import weakref
from typing import Any, Self

from raylora.config import EngineConfig
from raylora.engine.engine import Engine
from raylora.outputs import EngineStats


class Frontend:
    def __init__(
        self, model: str | os.PathLike[str], task_type: str = "generate", **engine_kwargs: Any
    ) -> None:
        self._engine = Engine(EngineConfig.from_kwargs(model, task_type, engine_kwargs))
        # Also runs at exit, where a daemon thread that is still inside torch would abort Python.
        self._finalizer = weakref.finalize(self, self._engine.shutdown)

    def stats(self) -> EngineStats:
        return self._engine.stats()

    def shutdown(self) -> None:
        """Free everything. Requests that have not finished fail with EngineDeadError."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
