"""Adapters that come from a trainer's memory: their copies, and which versions are in use."""

import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote

from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources.folder import Stamp
from raylora.adapters.sources.source import Fingerprint
from raylora.errors import AdapterError
from raylora.requests import LoRARequest

_SCHEME = "live://"
_UNNAMED = "in memory"


def snapshot(weights: Any, config: Any = None, name: str | None = None) -> AdapterFiles:
    """A picklable copy of a PEFT model or a state dict: the files that PEFT would save of it.

    Of several adapters, it takes the one that `config` belongs to, or else the one called `name`.
    A snapshot is its own copy.
    """
    from raylora.adapters.peft.export import export  # The other sources need no torch.

    if isinstance(weights, AdapterFiles):
        if config is not None:
            raise AdapterError("a snapshot has its own config; give none").naming(name or _UNNAMED)
        return weights if name is None else weights.at(name)
    try:
        return AdapterFiles(name or _UNNAMED, export(weights, config, name))
    except AdapterError as error:
        raise error.naming(name or _UNNAMED) from error.__cause__


def live_request(name: str, files: AdapterFiles) -> LoRARequest:
    """What `load_adapter` returns for these, on any engine. It names exactly this version."""
    check_name(name)
    path = f"{_SCHEME}{quote(name, safe='', errors='surrogatepass')}@{files.digest}"
    return LoRARequest(name, int(files.digest[:7], 16) + 1, path)


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name:
        raise AdapterError(f"an adapter's name must be a text that is not empty, not {name!r:.80}")


def is_live(lora_path: str) -> bool:
    return lora_path.startswith(_SCHEME)


def _name_in(lora_path: str) -> str:
    return unquote(lora_path.removeprefix(_SCHEME).partition("@")[0], errors="surrogatepass")


@dataclass(eq=False)
class LiveSource:
    """An `AdapterSource` with one version. The host cache may evict it, and read it again."""

    name: str
    path: str
    digest: str
    size: int
    # None once it has no users. Whatever still refers to the source then keeps no weights.
    files: AdapterFiles | None
    users: int = 0
    store: str | None = None

    def version(self) -> Fingerprint:
        return Fingerprint((("", Stamp(self.size, self.digest)),), self.path)

    def read(self, version: Fingerprint) -> AdapterFiles:
        if (files := self.files) is None:
            raise AdapterError("it has been unloaded")
        return files

    def read_downloaded(self, version: Fingerprint) -> AdapterFiles | None:
        return self.files


class LiveAdapters:
    """Each name's current version, and older ones for as long as a call uses them. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current: dict[str, LiveSource] = {}
        self._in_use: dict[str, LiveSource] = {}
        self.bytes = 0
        # Hears, outside the lock, of each version that is freed, and whether its digest went too.
        self.on_freed: Callable[[LiveSource, bool], None] = lambda *_: None

    def stage(self, name: str, files: AdapterFiles) -> LiveSource:
        """A version that no request can name yet. The caller must `release` it."""
        path = live_request(name, files).lora_path
        with self._lock:
            if path not in self._in_use:
                size = sum(map(len, files.contents.values()))
                self._in_use[path] = LiveSource(name, path, files.digest, size, files)
                self.bytes += size
            self._in_use[path].users += 1
            return self._in_use[path]

    def publish(self, source: LiveSource) -> None:
        with self._lock:
            replaced = self._current.get(source.name)
            self._current[source.name] = source
            source.users += 1
        self.release([replaced] if replaced else [])

    def unload(self, adapter: LoRARequest | str) -> None:
        """A request for a version that is already gone leaves its successor alone."""
        if isinstance(adapter, str):
            name, path = adapter, None
        elif isinstance(adapter, LoRARequest) and is_live(adapter.lora_path):
            name, path = _name_in(adapter.lora_path), adapter.lora_path
        else:
            raise AdapterError(
                "unload_adapter takes what load_adapter returned, or its name; a folder's adapter "
                "leaves by itself when its room is needed"
            )
        with self._lock:
            source = self._current.get(name)
            if source is None and path is None:
                raise AdapterError("none is loaded under that name").because("missing").naming(name)
            if source is None or path not in (None, source.path):
                return
            del self._current[name]
        self.release([source])

    def clear(self) -> None:
        with self._lock:
            sources, self._current = self._current.values(), {}
        self.release(sources)

    def use(self, lora_path: str) -> LiveSource:
        """Keeps that version, whatever replaces it, until `release`."""
        name = _name_in(lora_path)
        with self._lock:
            source = self._current.get(name)
            if source is not None and source.path == lora_path:
                source.users += 1
                return source
        if source is None:
            reason = "it has been unloaded, or was never loaded on this engine; call load_adapter"
        else:
            reason = (
                f"this request is for another version than the loaded one, {source.digest[:12]}; "
                "use the LoRARequest that the last load_adapter returned"
            )
        raise AdapterError(reason).because("missing").naming(name)

    def release(self, sources: Iterable[LiveSource]) -> None:
        for source in sources:
            with self._lock:
                source.users -= 1
                if source.users:
                    continue
                del self._in_use[source.path]
                source.files = None
                self.bytes -= source.size
                is_last = all(each.digest != source.digest for each in self._in_use.values())
            self.on_freed(source, is_last)
