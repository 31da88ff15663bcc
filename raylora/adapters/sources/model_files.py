"""Picks the files of a base model that are worth a download."""

import json
from collections.abc import Callable, Collection
from contextlib import suppress

from raylora.adapters import files
from raylora.adapters.files import MODULES_FILE, TEMPLATES_FOLDER
from raylora.adapters.sources.folder import Entries
from raylora.errors import AdapterError
from raylora.vllm_arguments import USE_A_SUPPORTED_CHECKPOINT

_SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py")
# In the order in which transformers looks for them.
_CHECKPOINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def model_paths(
    entries: Callable[[str], Entries], read: Callable[[str], bytes], weights: bool
) -> list[str]:
    """Leaves out optimizer state, exports to other formats, and weights saved twice.

    Without `weights`, all but the checkpoint: a Dense module's few weights are part of its recipe.
    """
    top = entries("")
    refuse_gguf(top.files)
    paths = _small(top.files) | (_checkpoint(top.files, read) if weights else set())
    subfolders = [TEMPLATES_FOLDER] if TEMPLATES_FOLDER in top.folders else []
    if MODULES_FILE in top.files:
        subfolders += files.module_folders(read(MODULES_FILE))
    for subfolder in subfolders:
        # Normalize has no files, so git and object stores drop its folder.
        with suppress(FileNotFoundError):
            names = entries(subfolder).files
            wanted = _small(names).union(files.module_files(names))
            paths |= {f"{subfolder}/{name}" for name in wanted}
    return sorted(paths)


def refuse_gguf(names: Collection[str]) -> None:
    """Unless the model's files have its weights in another format too."""
    others = (name for name in names if name in _CHECKPOINTS or name.endswith(".safetensors"))
    if any(name.endswith(".gguf") for name in names) and not any(others):
        raise AdapterError(
            f"it is quantized (GGUF), which raylora cannot load; {USE_A_SUPPORTED_CHECKPOINT}"
        )


def _small(names: Collection[str]) -> set[str]:
    return {name for name in names if name.endswith(_SMALL_FILES)}


def _checkpoint(names: frozenset[str], read: Callable[[str], bytes]) -> set[str]:
    first = next((name for name in _CHECKPOINTS if name in names), None)
    if first is None:  # A config may name its own weights file.
        return {name for name in names if name.endswith(".safetensors")}
    if not first.endswith(".json"):
        return {first}
    try:
        return set(json.loads(read(first))["weight_map"].values()) & names
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise AdapterError(f"{first} is damaged: {error!r}") from None
