"""Makes a base model a local folder. One in an object store is copied once per version."""

from __future__ import annotations

import hashlib
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from raylora.adapters.files import check_sizes
from raylora.adapters.sources.disk_cache import cache_root
from raylora.adapters.sources.folder import Stamp, wait_out_tick
from raylora.adapters.sources.local import LocalFolder
from raylora.adapters.sources.model_files import model_paths, refuse_gguf
from raylora.adapters.sources.selection import list_top
from raylora.errors import AdapterError, ConfigError
from raylora.storage.uris import LocalPath, StorePath, is_uri, parse, redact

if TYPE_CHECKING:
    from raylora.adapters.sources.object_store import StoreFolder

_FOLDER = "models-v1"
_ATTEMPTS = 3


def fetch_model(
    model: str, cache_dir: str | None = None, *, revision: str | None = None, weights: bool = True
) -> str:
    """A folder with every file of the model, so that nothing later asks the Hub or a store.

    `weights=False` leaves out the checkpoint: the rest is enough to describe the model.
    """
    try:
        if os.path.exists(model):
            refuse_gguf(os.listdir(model) if os.path.isdir(model) else [model])
            return model
        if not is_uri(model):
            return _from_hub(model, revision, weights)
        place = parse(model)
        if isinstance(place, LocalPath):
            return place.path
        if isinstance(place, StorePath):
            return str(_copy_once(place, cache_root(cache_dir) / _FOLDER, weights))
        if place.revision or place.subfolder:
            raise AdapterError("give it as org/repo, and a revision as the `revision` argument")
        return _from_hub(place.repo, revision, weights)
    except (AdapterError, OSError) as error:
        raise ConfigError(redact(f"cannot read the base model {model}: {error}")) from None


def model_stamps(folder: str) -> dict[str, tuple[int, int]]:
    """The size and time of each file that a local model is read from; of none if it is gone."""
    try:
        paths = model_paths(
            LocalFolder(folder).entries, lambda p: Path(folder, p).read_bytes(), True
        )
        found = {path: Path(folder, path) for path in paths}
        statuses = {path: file.stat() for path, file in found.items() if file.exists()}
    except (AdapterError, OSError):
        return {}
    return {path: (status.st_size, status.st_mtime_ns) for path, status in statuses.items()}


def _from_hub(repo: str, revision: str | None, weights: bool) -> str:
    from raylora.adapters.sources.hub_model import hub_snapshot

    return str(hub_snapshot(repo, revision, weights))


def _copy_once(place: StorePath, models: Path, weights: bool) -> Path:
    from raylora.adapters.sources.object_store import StoreFolder

    folder = StoreFolder(place)
    home = models / _short_hash(place)
    for _ in range(_ATTEMPTS):
        stamps = _stamp_files(folder, weights)
        target = home / _short_hash(stamps)
        models.mkdir(mode=0o700, parents=True, exist_ok=True)
        home.mkdir(exist_ok=True)
        with FileLock(home / "lock"):
            if target.is_dir() or _copy(folder, stamps, target, weights):
                return target
    raise AdapterError("its files kept changing while they were read")


def _copy(folder: StoreFolder, stamps: dict[str, Stamp], target: Path, weights: bool) -> bool:
    """Makes `target` appear whole, unless the store's files changed meanwhile."""
    partial = target.with_name("partial")
    shutil.rmtree(partial, ignore_errors=True)
    needed = sum(stamp.size for stamp in stamps.values())
    if needed > (free := shutil.disk_usage(target.parent).free):
        raise AdapterError(
            f"it needs {needed:,} bytes and {target.parent} has {free:,} free; set lora_cache_dir"
        )
    try:
        for path in stamps:
            (partial / path).parent.mkdir(parents=True, exist_ok=True)
            folder.copy(path, partial / path)
        if _stamp_files(folder, weights) != stamps:
            return False
        partial.rename(target)
        return True
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _stamp_files(folder: StoreFolder, weights: bool) -> dict[str, Stamp]:
    top = list_top(folder)
    refuse_gguf(top.files)
    if not top.files & {"config.json", "tokenizer_config.json"}:
        raise AdapterError("it has no config.json; name the folder that save_pretrained() wrote")

    def read(path: str) -> bytes:
        stamp = folder.stamp(path)
        check_sizes({path: stamp.size})
        return folder.read(path, stamp)

    stamps = {path: folder.stamp(path) for path in model_paths(folder.entries, read, weights)}
    wait_out_tick(stamps.values())
    return stamps


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
