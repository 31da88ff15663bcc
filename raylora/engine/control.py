"""What changes a running engine: a new version of an adapter, sleeping and waking."""

import threading
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, nullcontext

from raylora import values
from raylora.adapters.cache.host import Hold
from raylora.adapters.files import AdapterFiles
from raylora.engine.build import Blueprint
from raylora.engine.engine import Engine
from raylora.engine.workers import Workers
from raylora.errors import ConfigError, unknown_name
from raylora.vllm_arguments import refusal

# vLLM wakes these one by one. Here they are one piece, which is taken once both are asked for.
_MEMORY_TAGS = frozenset({"weights", "kv_cache"})
_TAGS = _MEMORY_TAGS | {"scheduling"}
_OTHER_MODES = {
    "abort": "rows in flight finish first; cancel the ones that should not",
    "keep": "rows in flight finish first, since their KV cache is freed",
}


class EngineControl:
    """Thread-safe: one change runs at a time, and each blocks until it is done."""

    def __init__(self, engine: Engine, blueprint: Blueprint) -> None:
        self._engine = engine
        self._blueprint = blueprint
        self._changing = threading.Lock()
        self._tags_to_come = _MEMORY_TAGS

    def load_adapter(self, name: str, files: AdapterFiles) -> None:
        """No request can name the version until it has been built, as a folder's would be."""
        engine = self._engine
        source = engine.live.stage(name, files)
        try:
            with self._changing:
                engine.check_health()
                asleep = engine.is_sleeping
                with closing(self._blueprint.judge()) if asleep else nullcontext() as judge:
                    _wait_for((judge or engine.adapters).acquire(source))
                engine.live.publish(source)
        finally:
            engine.live.release([source])

    def sleep(self, level: int, mode: str) -> None:
        _check_sleep(level, mode)
        with self._changing:
            self._engine.check_health()
            self._tags_to_come = _MEMORY_TAGS
            if not self._engine.is_sleeping:
                self._blueprint.check_checkpoint()
                self._engine.suspend()
                self._blueprint.give_back_memory()

    def wake_up(self, tags: Iterable[str] | None) -> None:
        given = _TAGS if tags is None else _checked_tags(tags)
        with self._changing:
            self._engine.check_health()
            self._tags_to_come -= given
            if self._tags_to_come or not self._engine.is_sleeping:
                return
            # A new thread has none of a trainer's modes, such as autocast or a default device.
            with ThreadPoolExecutor(1, "raylora-wake") as thread:
                built = thread.submit(self._build).result()
            if isinstance(built, str):
                self._blueprint.give_back_memory()
                self._engine.check_health()
                raise ConfigError(
                    f"the engine is still asleep, and wake_up can be retried: {built}"
                )
            self._engine.resume(built)

    def _build(self) -> Workers | str:
        """A failure comes as text, since its frames hold all the memory that had been taken."""
        try:
            return self._blueprint.rebuild()
        except Exception as error:
            return str(error) if isinstance(error, ConfigError) else repr(error)


def _wait_for(claim: Future[Hold]) -> None:
    """It leaves no hold behind, even if it is interrupted."""
    try:
        claim.result().release()
    finally:
        if not claim.cancel() and claim.exception() is None:
            claim.result().release()


def _check_sleep(level: int, mode: str) -> None:
    if level == 0:
        raise refusal(
            "level=0", "there is no pause that queues requests; levels 1 and 2 both sleep"
        )
    if level not in (1, 2):
        raise ConfigError(f"level must be 1 or 2, not {values.shown(level)}")
    if mode != "wait":
        reason = _OTHER_MODES.get(str(mode))
        raise refusal(f"mode={values.shown(mode)}", reason or "the only mode is 'wait'")


def _checked_tags(tags: Iterable[str]) -> frozenset[str]:
    given = [tags] if isinstance(tags, str) or not isinstance(tags, Iterable) else list(tags)
    for tag in given:
        if not isinstance(tag, str) or tag not in _TAGS:
            raise ConfigError(unknown_name("tag", tag, _TAGS))
    return frozenset(given)
