"""The folders that the reference loads. A file that the engine passed over is in them too."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import is_offline_mode, snapshot_download

from raylora.adapters.files import AdapterFiles
from raylora.adapters.sources import fetch_model
from raylora.adapters.sources.hub_client import hub_errors
from raylora.storage.uris import LocalPath, is_uri, parse

# Where the libraries keep settings, templates and vocabularies.
_SIDE_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]


def base_folder(model: str, cache_dir: str | None, revision: str | None) -> str:
    folder, repo = fetch_model(model, cache_dir, revision=revision), model.removeprefix("hf://")
    if folder != model and not is_uri(repo) and not is_offline_mode():
        commit = Path(folder).name
        with hub_errors():
            snapshot_download(
                repo, revision=commit, allow_patterns=_SIDE_FILES, ignore_patterns="*/*"
            )
    return folder


@contextmanager
def adapter_folder(files: AdapterFiles) -> Iterator[str]:
    """A copy, so that a trainer that saves meanwhile cannot change the weights under it."""
    with tempfile.TemporaryDirectory(prefix="raylora-verify-") as folder:
        for name, data in files.contents.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(data)
        if isinstance(place := parse(files.location), LocalPath):
            for path in (path for each in _SIDE_FILES for path in Path(place.path).glob(each)):
                if path.is_file() and path.name not in files.contents:
                    Path(folder, path.name).symlink_to(path)
        yield folder
