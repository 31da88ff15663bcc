"""Copies a base model out of an object store, once per machine and version."""

from __future__ import annotations

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from filelock import FileLock

from raylora.adapters.files import MODULES_FILE, TEMPLATES_FOLDER, check_sizes, module_folders
from raylora.adapters.sources.disk_cache import cache_root
from raylora.adapters.sources.folder import Stamp, wait_out_tick
from raylora.adapters.sources.selection import list_top
from raylora.errors import AdapterError, ConfigError
from raylora.storage.uris import LocalPath, StorePath, is_uri, parse, redact

if TYPE_CHECKING:
    from raylora.adapters.sources.object_store import StoreFolder

_FOLDER = "models-v1"
_ATTEMPTS = 3
_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")


def fetch_model(
    model: str, cache_dir: str | None = None, *, revision: str | None = None, weights: bool = True
) -> str:
    """A URI becomes a local folder. A folder or a Hub id is returned as it is.

    `weights=False` copies only configs and the tokenizer: enough to describe the model.
    """
    if not is_uri(model):
        return model
    try:
        place = parse(model)
        if isinstance(place, LocalPath):
            return place.path
        if isinstance(place, StorePath):
            return str(_copy_once(place, cache_root(cache_dir) / _FOLDER, weights))
        if place.revision or place.subfolder:
            raise AdapterError("give it as org/repo, and a revision as the `revision` argument")
        return place.repo
    except (AdapterError, OSError) as error:
        raise ConfigError(redact(f"base model {model}: {error}")) from None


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
    if not top.files & {"config.json", "tokenizer_config.json"}:
        raise AdapterError("it has no config.json; name the folder that save_pretrained() wrote")
    subfolders = [TEMPLATES_FOLDER] if TEMPLATES_FOLDER in top.folders else []
    if MODULES_FILE in top.files:
        stamp = folder.stamp(MODULES_FILE)
        check_sizes({MODULES_FILE: stamp.size})
        subfolders += module_folders(folder.read(MODULES_FILE, stamp))
    paths = _model_files(top.files)
    for subfolder in subfolders:
        with suppress(FileNotFoundError):
            paths += [
                f"{subfolder}/{name}" for name in _model_files(folder.entries(subfolder).files)
            ]
    stamps = {
        path: folder.stamp(path) for path in sorted(paths) if weights or path.endswith(_SMALL_FILES)
    }
    wait_out_tick(stamps.values())
    return stamps


def _model_files(names: frozenset[str]) -> list[str]:
    """Leaves out optimizer state, exports to other formats, and weights saved twice."""
    weights = [name for name in names if name.endswith(".safetensors")] or [
        name for name in names if PurePosixPath(name).match("pytorch_model*.bin")
    ]
    return weights + [name for name in names if name.endswith(_SMALL_FILES)]


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]
