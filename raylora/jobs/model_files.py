"""What a job can tell of its model without loading it."""

import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from raylora.config import EngineConfig
from raylora.errors import ConfigError
from raylora.storage.paths import StoragePath
from raylora.storage.uris import is_uri

if TYPE_CHECKING:
    from raylora.model.families.entry import Vision

_MODEL_FILES = (".json", ".safetensors", ".bin", ".model", ".txt", ".jinja")
_WHOLE_FILE_BYTES = 64 << 20
_SAMPLES, _SAMPLE_BYTES = 256, 16 << 10


def has_tower(engine: EngineConfig) -> bool:
    return vision_of(engine) is not None


def vision_of(engine: EngineConfig) -> "Vision | None":
    """Of a tower that the engine can run. A missing or damaged config is the engine's to name."""
    if _is_on_hub(engine.model):
        location = StoragePath.parse(_hub_config(engine.model, engine.revision))
    else:
        location = StoragePath.parse(engine.model) / "config.json"
    try:
        config = dict(json.loads(location.read()))
    except (OSError, ValueError, TypeError):
        return None
    if "vision_config" not in config:
        return None
    # It imports torch, which takes seconds.
    from raylora.model.families import WRAPPERS

    return getattr(WRAPPERS.get(str(config.get("model_type"))), "vision", None)


def model_content(model: str, revision: str | None) -> str:
    if _is_on_hub(model):
        return f"commit:{Path(_hub_config(model, revision)).parent.name}"
    folder = StoragePath.parse(model)
    files = [
        folder / entry.base_name
        for entry in folder.entries()
        if entry.is_file and entry.base_name.endswith(_MODEL_FILES)
    ]
    if not files:
        raise ConfigError(f"{folder} holds no model")
    with ThreadPoolExecutor(8) as pool:
        digests = list(pool.map(_file_content, files))
    return f"sha256:{hashlib.sha256(''.join(digests).encode()).hexdigest()}"


def _file_content(location: StoragePath) -> str:
    """Large weights are sampled: training moves nearly every number of the tensors it touches."""
    with location.open() as file:
        size = file.size()
        digest = hashlib.sha256(f"{location.name} {size}".encode())
        if size <= _WHOLE_FILE_BYTES:
            digest.update(file.read())
        else:
            for sample in range(_SAMPLES):
                offset = sample * (size - _SAMPLE_BYTES) // (_SAMPLES - 1)
                digest.update(file.read_at(_SAMPLE_BYTES, offset))
    return digest.hexdigest()


def _hub_config(model: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(model, "config.json", revision=revision)
    # The client's errors share no base class.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"the model {model!r} is neither a folder nor a readable Hub repository: {cause}"
        ) from None


def _is_on_hub(model: str) -> bool:
    return not is_uri(model) and not os.path.isdir(model)
