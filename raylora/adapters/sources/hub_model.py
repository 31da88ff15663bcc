"""A Hub model as a folder: one commit's snapshot in the Hub's cache, with no file missing.

transformers takes an optional file that it fails to fetch for one that the model does not have.
Here the commit's listing says which files there are, and each of them arrives or nothing runs.
"""

import glob
import logging
from functools import cache
from pathlib import Path

from huggingface_hub import (
    constants,
    errors,
    get_cached_repo_tree,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import validate_repo_id

from raylora.adapters.files import CONFIG_FILE, MODULES_FILE, TOKENIZER_SETTINGS_FILES
from raylora.adapters.sources.folder import StoreDownError
from raylora.adapters.sources.hub_client import Tree, current_commit, hub_errors, stamp_of, tree_at
from raylora.adapters.sources.model_files import model_paths, refuse_gguf
from raylora.errors import AdapterError, some_of

logger = logging.getLogger("raylora")

# Of a model, of a tokenizer alone, and of an adapter that was given for a model.
_MARKERS = ("config.json", "tokenizer_config.json", "tokenizer.json", CONFIG_FILE)
# Nothing fails without these, or without a subfolder's files: the results are just different.
_OPTIONAL_FILES = (
    *TOKENIZER_SETTINGS_FILES,
    *("generation_config.json", "chat_template.jinja", "chat_template.json", MODULES_FILE),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)


def hub_snapshot(repo: str, revision: str | None, weights: bool) -> Path:
    with hub_errors():
        validate_repo_id(repo)
    try:
        with hub_errors():
            marker = _marker(repo, revision)
            snapshot = Path(hf_hub_download(repo, marker, revision=revision)).parent
            if constants.HF_HUB_OFFLINE:
                _check_cached(repo, snapshot)
            else:
                _complete(repo, snapshot, weights)
    except StoreDownError as error:
        raise AdapterError(
            f"{error}. With no network, run `hf download {repo}` beforehand, or set "
            "HF_HUB_OFFLINE=1 to use the Hub's cache as it is"
        ) from error
    return snapshot


def _marker(repo: str, revision: str | None) -> str:
    """A file whose download names the commit. With a cached one, so does a Hub that is down."""
    for name in _MARKERS:
        if isinstance(try_to_load_from_cache(repo, name, revision=revision), str):
            return name
    if constants.HF_HUB_OFFLINE:
        raise _not_cached(repo, "no such folder")
    present = tree_at(repo, current_commit(repo, revision, _MARKERS[0])).stamps
    if marker := next((name for name in _MARKERS if name in present), None):
        return marker
    refuse_gguf(present)
    raise AdapterError("it has no config.json")


def _complete(repo: str, snapshot: Path, weights: bool) -> None:
    commit = snapshot.name

    def read(path: str) -> bytes:
        return Path(hf_hub_download(repo, path, revision=commit)).read_bytes()

    listed = _cached_tree(repo, commit)
    paths = model_paths((listed or tree_at(repo, commit)).entries, read, weights)
    # It also keeps the listing, with which a later start needs no Hub.
    if listed is None or _missing(snapshot, paths):
        snapshot_download(repo, revision=commit, allow_patterns=list(map(glob.escape, paths)))
    # When the Hub fails, it returns whatever the cache has.
    if missing := _missing(snapshot, paths):
        raise StoreDownError(f"the Hub did not send {some_of(missing)}")


def _check_cached(repo: str, snapshot: Path) -> None:
    """A cache that transformers filled lacks the files that it had no use for, and that is fine."""
    listed = _cached_tree(repo, snapshot.name)
    if listed is None:
        _warn_unlisted(repo)
        return

    def read(path: str) -> bytes:
        return b"" if _missing(snapshot, [path]) else (snapshot / path).read_bytes()

    paths = model_paths(listed.entries, read, weights=False)
    optional = [path for path in paths if "/" in path or path in _OPTIONAL_FILES]
    if missing := _missing(snapshot, optional):
        raise _not_cached(repo, f"the Hub's cache lacks its {some_of(missing)}")


def _cached_tree(repo: str, commit: str) -> Tree | None:
    try:
        listed = get_cached_repo_tree(repo, revision=commit)
    except errors.CachedRepoTreeNotFoundError:
        return None
    return Tree({file.path: stamp_of(file) for file in listed})


def _missing(snapshot: Path, paths: list[str]) -> list[str]:
    return [path for path in paths if not (snapshot / path).is_file()]


def _not_cached(repo: str, problem: str) -> AdapterError:
    return AdapterError(
        f"{problem}, and HF_HUB_OFFLINE is set; `hf download {repo}` makes it available offline"
    )


@cache
def _warn_unlisted(repo: str) -> None:
    logger.warning(
        "HF_HUB_OFFLINE is set and the Hub's cache has no listing of %s, so any file of it that "
        "is not cached is taken as absent; `hf download %s` completes it",
        repo,
        repo,
    )
