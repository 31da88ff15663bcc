"""What a row's `model` cell names: the base model, one adapter, or nothing that may be used."""

import numbers
import os
import re
import stat
import zlib
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from raylora.adapters import files
from raylora.adapters.sources.folder import Stamp, tick_left
from raylora.adapters.sources.local import LocalFolder, stamp_of
from raylora.adapters.sources.selection import adapter_paths
from raylora.errors import AdapterError, ConfigError, unknown_name
from raylora.requests import LoRARequest
from raylora.storage.uris import Either, LocalPath, is_uri, join, parse, redact

MAX_NAME_LENGTH = 4096
_LISTED_NAMES = 200
_REMEMBERED_NAMES = 1 << 15
# How pandas writes a whole number to text when its column also has nulls.
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9][0-9]*)\.0")
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f\\\ud800-\udfff]")


class AdapterNames:
    def __init__(
        self,
        model: str | os.PathLike[str],
        root: str | os.PathLike[str] | None,
        lora_modules: Mapping[Any, Any] | None,
    ) -> None:
        self._model = os.fspath(model)
        self._root = None if root is None else _checked_root(root)
        self._modules = {} if lora_modules is None else _checked_modules(lora_modules, self._model)
        # By name, with the stamps of the folders that the name leads through.
        self._known: dict[str, tuple[list[Stamp], LoRARequest]] = {}
        self._local_root = None if self._root is None or is_uri(self._root) else self._root
        self.configured = root is not None or lora_modules is not None

    def resolve(self, value: object) -> LoRARequest | None:
        """None means the base model."""
        name = name_in(value)
        if name in ("", self._model):
            return None
        if name not in self._modules and _WHOLE_FLOAT.fullmatch(name):
            if self._root is not None and is_uri(self._root):
                # Only the store can tell whether it has such a folder, and no row waits here.
                either = Either(self._locate(name))
                either.otherwise = self._locate(name_in(float(name)))
                return _request(name, either)
            if (self.configured and self._root is None) or not os.path.isdir(self._locate(name)):
                name = name_in(float(name))
        known = self._known.get(name)
        # Following links takes many system calls, and a job asks for a name in every batch.
        stamps = self._stamps(name)
        if known is not None and known[0] == stamps:
            return known[1]
        request = _request(name, self._locate(name))
        if stamps is not None and (not stamps or _has_only_files(request.lora_path)):
            if len(self._known) >= _REMEMBERED_NAMES:
                self._known.clear()
            self._known[name] = stamps, request
        return request

    def _stamps(self, name: str) -> list[Stamp] | None:
        """Of each folder on a name's way under a local root. None for a link or a new one."""
        stamps: list[Stamp] = []
        if (path := self._local_root) is None or name in self._modules:
            return stamps
        if name not in self._known and not _stays_inside(name.rstrip("/")):
            return None
        for part in name.rstrip("/").split("/"):
            try:
                status = os.lstat(path := f"{path}/{part}")
            except OSError:
                return None
            if not stat.S_ISDIR(status.st_mode) or tick_left(status.st_ctime_ns):
                return None
            stamps.append(stamp_of(status))
        return stamps

    def _locate(self, name: str) -> str:
        if name in self._modules:
            return self._modules[name]
        if self._root is not None:
            return _under_root(self._root, name)
        if self.configured:
            raise AdapterError(self._not_a_module(name))
        return name

    def _not_a_module(self, name: str) -> str:
        if 0 < len(self._modules) <= _LISTED_NAMES:
            return unknown_name("adapter", name, self._modules)
        return f"unknown adapter {name!r}; it is none of the {len(self._modules)} in lora_modules"


def _request(name: str, location: str) -> LoRARequest:
    label = redact(name)
    return LoRARequest(label, zlib.crc32(label.encode(errors="replace")) + 1, location)


def name_in(value: object) -> str:
    """A cell as text, and "" if it is null. numpy turns integer ids beside nulls into floats."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            value = value.decode()
    if isinstance(value, str):
        if len(value) > MAX_NAME_LENGTH:
            raise AdapterError(
                f"an adapter's name has {len(value):,} characters; the limit is {MAX_NAME_LENGTH}"
            )
        return str(value)
    if value is None or type(value).__name__ == "NAType":
        return ""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return str(int(value))
    if isinstance(value, Decimal) and value.is_finite() and value == int(value):
        return str(int(value))
    if isinstance(value, float | np.floating):
        if np.isnan(value):
            return ""
        if float(value).is_integer():
            if np.spacing(np.abs(value)) > 1:
                raise AdapterError(
                    f"the id {value!r} arrived as a float too large to be exact, so it may be "
                    'another adapter\'s; use strings, or batch_format="pyarrow"'
                )
            return str(int(value))
    raise AdapterError(f"an adapter is named by text or a whole number, not {value!r:.200}")


def _checked_root(root: object) -> str:
    setting = "dynamic_lora_loading_path"
    if not isinstance(root, str | os.PathLike) or not root:
        raise ConfigError(f"{setting} must be a folder or a URI, not {root!r}")
    text = os.fspath(root)
    try:
        place = parse(text if is_uri(text) else os.path.abspath(os.path.expanduser(text)))
    except AdapterError as error:
        raise ConfigError(redact(f"{setting} {text}: {error}")) from None
    if not isinstance(place, LocalPath):
        return text
    if not os.path.isdir(place.path):
        raise ConfigError(
            f"{setting} {place.path} is not a folder on this machine; every node needs it, or "
            "use a URI such as s3://bucket/adapters or hf://org/repo"
        )
    return place.path


def _checked_modules(lora_modules: object, model: str) -> dict[str, str]:
    if not isinstance(lora_modules, Mapping):
        raise ConfigError(
            f"lora_modules must be a mapping of names to locations, not a "
            f"{type(lora_modules).__name__}"
        )
    modules: dict[str, str] = {}
    for key, location in lora_modules.items():
        if not isinstance(location, str | os.PathLike) or not location:
            raise ConfigError(
                f"lora_modules[{key!r}] must be a folder, a URI or a Hub id, not {location!r}"
            )
        try:
            name, place = name_in(key), parse(os.fspath(location))
        except AdapterError as error:
            raise ConfigError(f"lora_modules[{key!r}]: {error}") from None
        if name in ("", model):
            raise ConfigError(f"lora_modules cannot use the name {key!r}: it means the base model")
        if name in modules:
            raise ConfigError(f"lora_modules has the name {name!r} twice")
        modules[name] = place.path if isinstance(place, LocalPath) else os.fspath(location)
    return modules


def _under_root(root: str, name: str) -> str:
    relative = name.rstrip("/")
    if not _stays_inside(relative):
        raise AdapterError(
            f"adapter {redact(name)!r} is outside dynamic_lora_loading_path; a name is a plain "
            "relative path under it, such as 'alice' or 'run3/checkpoint-100'"
        )
    if not is_uri(root) and (link := _link_leaving(root, relative)) is not None:
        raise AdapterError(
            f"adapter {name!r}: {link} is a link to outside dynamic_lora_loading_path; copy it "
            "in, or give the adapter in lora_modules"
        )
    return join(root, relative)


def _stays_inside(name: str) -> bool:
    """Percent-encoded forms count too: gateways in front of a store may decode them."""
    while not _FORBIDDEN.search(name) and not {"", ".", ".."} & set(name.split("/")):
        if (decoded := unquote(name)) == name:
            return True
        name = decoded
    return False


def _has_only_files(folder: str) -> bool:
    """Whether all that is read lies in the folder itself, so that a new link changes its stamp."""
    with suppress(OSError), os.scandir(folder) as entries:
        return not any(
            entry.is_symlink() or entry.name in (files.MODULES_FILE, files.TEMPLATES_FOLDER)
            for entry in entries
        )
    return False


def _link_leaving(root: str, name: str) -> str | None:
    """The first of an adapter's folder and files whose real place is outside the root."""
    real_root = Path(os.path.realpath(root))
    real_folder = Path(os.path.realpath(real_root / name))
    if not real_folder.is_relative_to(real_root):
        return "its folder"
    # The Hub's cache keeps a repository's files as links from snapshots/ into its blobs/, and
    # those may link on into the blobs/ that all its repositories share.
    allowed = [real_root] + [
        blobs
        for snapshots in (real_root, *real_root.parents)
        if snapshots.name == "snapshots" and snapshots.parent.name.startswith("models--")
        for blobs in (snapshots.with_name("blobs"), snapshots.parent.with_name("blobs"))
    ]
    folder = LocalFolder(str(real_folder))

    def leaves(path: str) -> bool:
        file = os.path.join(real_folder, path)
        if "/" not in path and not os.path.islink(file):
            return False
        return not any(map(Path(os.path.realpath(file)).is_relative_to, allowed))

    def module_folders() -> tuple[str, ...]:
        if leaves(files.MODULES_FILE):
            return ()
        stamp = folder.stamp(files.MODULES_FILE)
        files.check_sizes({files.MODULES_FILE: stamp.size})
        return files.module_folders(folder.read(files.MODULES_FILE, stamp))

    try:
        paths = adapter_paths(folder, folder.entries(""), module_folders)
    except (OSError, AdapterError):
        # Reading it fails the same way, and says why.
        return None
    return next(filter(leaves, paths), None)
