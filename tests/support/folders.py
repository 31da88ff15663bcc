"""Adapter folders whose bytes nothing parses, for the tests of storage."""

from pathlib import Path

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
# pyarrow loses the text of an S3 error that is longer than the read that met it.
SOME_WEIGHTS = b"weights" * 100


def adapter_contents(weights=SOME_WEIGHTS, extra=None):
    return {CONFIG: b'{"peft_type": "LORA"}', WEIGHTS: weights, **(extra or {})}


def write_folder(folder, contents) -> str:
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, path).write_bytes(content)
    return str(folder)


def read_folder(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def cached_bytes(cache_dir):
    return sum(file.stat().st_size for file in Path(cache_dir).rglob("*.zip"))
