"""Picks an adapter's files out of a folder, or says what the folder holds in their place."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from errno import ENAMETOOLONG

from raylora.adapters import files
from raylora.adapters.files import CONFIG_FILE, MODULES_FILE, TEMPLATES_FOLDER, WEIGHTS_FILES
from raylora.adapters.sources.folder import Entries, Folder, NoFolderError
from raylora.errors import AdapterError, some_of


def list_top(folder: Folder) -> Entries:
    try:
        return folder.entries("")
    except FileNotFoundError:
        raise NoFolderError("no such folder").because("missing") from None
    except NotADirectoryError:
        is_file = AdapterError("it is a file; name the folder that holds it")
        raise is_file.because("missing") from None
    except OSError as error:
        if error.errno != ENAMETOOLONG:
            raise
        raise AdapterError("no folder can have so long a name").because("missing") from None


def adapter_paths(
    folder: Folder, top: Entries, module_folders: Callable[[], Iterable[str]]
) -> list[str]:
    paths = files.top_level_files(top.files)
    if TEMPLATES_FOLDER in top.folders:
        templates = folder.entries(TEMPLATES_FOLDER).files
        paths += [f"{TEMPLATES_FOLDER}/{name}" for name in templates if name.endswith(".jinja")]
    for module in module_folders() if MODULES_FILE in top.files else ():
        # Normalize has no files, so git and object stores drop its folder.
        with suppress(FileNotFoundError, NotADirectoryError):
            paths += [
                f"{module}/{name}" for name in files.module_files(folder.entries(module).files)
            ]
    files.check_count(len(paths))
    return sorted(paths)


def marks_an_adapter(name: str) -> bool:
    """Either file will do, so that a search also finds the adapters that lack the other."""
    return name == CONFIG_FILE or name in WEIGHTS_FILES


def require_adapter(top: Entries) -> None:
    weights = [name for name in WEIGHTS_FILES if name in top.files]
    if CONFIG_FILE in top.files and weights:
        return
    if CONFIG_FILE in top.files:
        raise AdapterError(
            f"it has {CONFIG_FILE} but no {WEIGHTS_FILES[0]} or {WEIGHTS_FILES[1]} "
            f"(found: {some_of(sorted(top.files), limit=8)}); copy the weights in, or save it "
            "again with save_pretrained()"
        )
    if weights:
        raise AdapterError(
            f"it has {weights[0]} but no {CONFIG_FILE}; copy that in from the training run, "
            "since the weights do not record their scale"
        )
    raise AdapterError(f"it has no {CONFIG_FILE}: {what_is_there(top)}").because("missing")


def what_is_there(top: Entries) -> str:
    if not top.files and not top.folders:
        return "the folder is empty"
    if checkpoints := [name for name in top.folders if name.startswith("checkpoint")]:
        last = max(checkpoints, key=lambda name: (len(name), name))
        found = some_of(sorted(checkpoints), limit=8)
        return f"it is a folder of checkpoints ({found}); name one, such as {last!r}"
    if "config.json" in top.files and any(
        name.startswith(("model", "pytorch_model")) and name.endswith((".safetensors", ".bin"))
        for name in top.files
    ):
        return (
            "it is a full model, or one with its adapter merged in; use it as the base `model`, "
            "or save the adapter unmerged"
        )
    if any(name.endswith(".gguf") for name in top.files):
        return "it holds GGUF files, which are not read; use the PEFT folder they were made from"
    found = some_of(sorted([*top.files, *(f"{name}/" for name in top.folders)]), limit=8)
    return f"found {found}; name the folder that PEFT's save_pretrained() wrote"
