"""The files of an adapter's folder that bear on results, their size limits and their digest."""

import hashlib
import json
from collections.abc import Callable, Collection, Mapping
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from raylora.errors import AdapterError

# A file of a model's or an adapter's folder, by relative path; None if there is none.
ReadFile = Callable[[str], bytes | None]

CONFIG_FILE = "adapter_config.json"
SENTENCE_CONFIG_FILE = "config_sentence_transformers.json"
MODULES_FILE = "modules.json"
TEMPLATES_FOLDER = "additional_chat_templates"
# The first one present is used. The last two are MLX's, read only to be refused by name.
WEIGHTS_FILES = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapters.safetensors",
    "adapters.npz",
)
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
)
TOKENIZER_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = (*VOCABULARY_FILES, "merges.txt", *TOKENIZER_SETTINGS_FILES)
_TEXT_FILES = {
    *TOKENIZER_FILES,
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
}
_MODULE_CONFIG_FILES = ("config.json", "sentence_bert_config.json")
_SIDE_FILES = {
    *_TEXT_FILES,
    *_MODULE_CONFIG_FILES,
    MODULES_FILE,
    SENTENCE_CONFIG_FILE,
}
# Read only for a base that takes images. On any other, a digest is as it was released.
IMAGE_SETTINGS_FILES = ("preprocessor_config.json", "processor_config.json")
MODULE_WEIGHTS_FILES = ("model.safetensors", "pytorch_model.bin")

MAX_CONFIG_BYTES = 4 << 20
MAX_SIDE_FILE_BYTES = 128 << 20
MAX_ADAPTER_BYTES = 8 << 30
MAX_FILES = 256


@dataclass(frozen=True)
class AdapterFiles:
    """One consistent snapshot of an adapter's folder, by relative path."""

    location: str
    contents: Mapping[str, bytes] = field(repr=False)
    digest: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "digest", content_digest(self.contents))

    def at(self, location: str) -> "AdapterFiles":
        """The same files under another name, without hashing them again."""
        moved = copy(self)
        object.__setattr__(moved, "location", location)
        return moved


def read_local(folder: str, name: str) -> bytes | None:
    """With `folder` bound, a `ReadFile`."""
    path = Path(folder, name)
    return path.read_bytes() if path.is_file() else None


def content_digest(contents: Mapping[str, bytes]) -> str:
    """SHA-256 over each file's `path NUL size NUL bytes`, in order of path."""
    digest = hashlib.sha256()
    for path in sorted(contents):
        digest.update(f"{path}\0{len(contents[path])}\0".encode(errors="surrogateescape"))
        digest.update(contents[path])
    return digest.hexdigest()


def top_level_files(present: Collection[str]) -> list[str]:
    """Which of the files directly in an adapter's folder are read."""
    weights = [name for name in WEIGHTS_FILES if name in present][:1]
    return [name for name in present if name == CONFIG_FILE or name in _SIDE_FILES] + weights


def bears_on_text(name: str) -> bool:
    return name in _TEXT_FILES or name.startswith(f"{TEMPLATES_FOLDER}/")


def check_copied(name: str, data: bytes) -> None:
    """Refuses what a failed copy, or a clone without Git LFS, leaves in a file's place."""
    if not data or data.isspace():
        raise AdapterError(f"{name} is empty; save or copy the adapter again")
    if data.startswith(b"version https://git-lfs"):
        raise AdapterError(f"{name} is a Git LFS pointer; run `git lfs pull`")


def json_object(contents: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    check_copied(name, data := contents.get(name, b"{}"))
    try:
        parsed = json.loads(data)  # From bytes, json skips a byte-order mark.
    except (ValueError, RecursionError) as error:
        raise AdapterError(f"{name} is not valid JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise AdapterError(f"{name} must hold a JSON object")
    return parsed


def read_json(read_file: ReadFile, name: str) -> dict[str, Any]:
    """Empty if there is no such file."""
    data = read_file(name)
    return {} if data is None else json_object({name: data}, name)


def module_files(present: Collection[str]) -> list[str]:
    """Which of the files in a sentence-transformers module's folder are read."""
    weights = [name for name in MODULE_WEIGHTS_FILES if name in present][:1]
    return [name for name in present if name in _MODULE_CONFIG_FILES] + weights


def module_folders(modules_json: bytes) -> tuple[str, ...]:
    """The subfolders that modules.json names. A malformed file is for its parser to refuse."""
    try:
        paths = [PurePosixPath(module["path"]) for module in json.loads(modules_json)]
    except (ValueError, TypeError, KeyError, RecursionError):
        return ()
    for path in paths:
        if path.is_absolute() or ".." in path.parts or "\\" in str(path) or "\0" in str(path):
            raise AdapterError(f"{MODULES_FILE} names {str(path)!r}, which is outside its folder")
    folders = tuple(sorted({str(path) for path in paths if path.parts}))
    check_count(len(folders))
    return folders


def check_count(count: int) -> None:
    if count > MAX_FILES:
        raise AdapterError(f"it has {count:,} module or template files; the limit is {MAX_FILES}")


def check_sizes(sizes: Mapping[str, int]) -> None:
    """Refuses, from a listing alone, files that are too large to read."""
    for path, size in sizes.items():
        name = path.rpartition("/")[2]
        if name in (CONFIG_FILE, MODULES_FILE, *IMAGE_SETTINGS_FILES):
            limit = MAX_CONFIG_BYTES
        elif name in WEIGHTS_FILES or name in MODULE_WEIGHTS_FILES:
            limit = MAX_ADAPTER_BYTES
        else:
            limit = MAX_SIDE_FILE_BYTES
        if size > limit:
            raise AdapterError(f"{path} is too large: {size:,} bytes; the limit is {_unit(limit)}")
    if (total := sum(sizes.values())) > MAX_ADAPTER_BYTES:
        raise AdapterError(
            f"its files are too large: {total:,} bytes; the limit is {_unit(MAX_ADAPTER_BYTES)}"
        )


def _unit(limit: int) -> str:
    return f"{limit >> 30} GiB" if limit >= 1 << 30 else f"{limit >> 20} MiB"
