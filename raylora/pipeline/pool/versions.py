"""Which weights a pool's names mean, and how long each copy of them is kept.

Every call carries a manifest, and an engine fetches what it lacks from the object store. So a
restarted engine needs nobody to remember it, and a batch cannot run on another call's weights.
"""

import asyncio
import gc
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from raylora.requests import LoRARequest

if TYPE_CHECKING:
    from raylora.engine.llm import AsyncLLM

# A name and a digest.
_Key = tuple[str, str]
# A collection takes a few tenths of a second in a process that has torch.
_MAX_LINGERING_VERSIONS = 4
_MAX_LINGERING_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Version:
    digest: str
    size: int
    # The `ObjectRef` of a snapshot. Ray frees that with the last manifest that has it.
    weights: Any


@dataclass(frozen=True)
class Manifest:
    """A pool's adapters at one moment, by name. A later one has a higher number."""

    number: int = 0
    versions: Mapping[str, Version] = field(default_factory=dict)


class FormerVersions:
    """Gets replaced versions out of the object store, once the Datasets that had them are dropped.

    A Dataset that has run is in a reference cycle, which Python may leave for many rounds.
    """

    def __init__(self) -> None:
        self._lingering = WeakSet[Version]()

    def add(self, versions: Iterable[Version]) -> None:
        self._lingering.update(versions)

    def collect(self) -> None:
        size = sum(version.size for version in self._lingering)
        if len(self._lingering) >= _MAX_LINGERING_VERSIONS or size >= _MAX_LINGERING_BYTES:
            # Those that survive are wanted, and are no reason to collect again.
            self._lingering.clear()
            gc.collect()


class LoadedVersions:
    """Keeps the newest manifest's versions in an engine, and older ones while they are in use."""

    def __init__(self, engine: "AsyncLLM") -> None:
        self._engine = engine
        self._newest, self._current = 0, set[_Key]()
        self._users = Counter[_Key]()
        self._loaded: dict[_Key, LoRARequest] = {}
        self._changing = asyncio.Lock()

    @asynccontextmanager
    async def holding(self, manifest: Manifest) -> AsyncIterator[dict[str, LoRARequest]]:
        """Yields a request for each name. A manifest that cannot be loaded changes nothing."""
        wanted = {(name, each.digest): each.weights for name, each in manifest.versions.items()}
        self._users.update(wanted.keys())
        try:
            if wanted.keys() - self._loaded.keys():
                # A cancelled call must not leave the engine with a version that nobody noted.
                await asyncio.shield(self._load(wanted))
            if manifest.number > self._newest:
                self._newest, self._current = manifest.number, set(wanted)
            yield {name: self._loaded[name, digest] for name, digest in wanted}
        finally:
            self._users -= Counter(wanted.keys())
            await asyncio.shield(self._free_unused())

    async def _load(self, wanted: Mapping[_Key, Any]) -> None:
        async with self._changing:
            for (name, digest), weights in wanted.items():
                if (name, digest) not in self._loaded:
                    # To the engine, loading a name again would be the end of its former version.
                    request = await self._engine.load_adapter(
                        f"{name}@{digest[:12]}", await weights
                    )
                    self._loaded[name, digest] = replace(request, lora_name=name)

    async def _free_unused(self) -> None:
        async with self._changing:
            while unused := self._loaded.keys() - self._current - self._users.keys():
                await self._engine.unload_adapter(self._loaded.pop(unused.pop()))
