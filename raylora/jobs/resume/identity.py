"""What makes a job this job: its input, its model, and the settings that bear on results.

The input, the model and the adapters are known by their content, so a new machine with fresh
copies can take a job over.
"""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any, NamedTuple

from raylora.adapters.sources import AdapterSources
from raylora.errors import AdapterError, some_of
from raylora.jobs.inputs.options import PICTURES
from raylora.jobs.inputs.reading import Source
from raylora.jobs.model_files import has_tower, model_content
from raylora.jobs.resume.summary import Summary
from raylora.requests import OPTION_COLUMNS
from raylora.stage.settings import StageSettings
from raylora.storage.uris import public_name
from raylora.values import shown

Identity = dict[str, Any]
READ_DIFFERENTLY = "the version of raylora that began it read the same input as another table"

# The other engine settings change speed and memory only, so a rerun is free to change them.
_ENGINE_SETTINGS = (
    *("dtype", "quantization", "max_model_len", "seed", "revision", "tokenizer"),
    "trust_remote_code",
)
_NAMED_FILES = 3


class Stale(NamedTuple):
    """What became of an adapter that committed rows were computed with."""

    description: str
    readable: bool


def identify(source: Source, settings: StageSettings) -> Identity:
    engine = settings.engine_config()
    root = settings.dynamic_lora_loading_path
    values = {
        "task": settings.task_type,
        "adapters": root and public_name(os.fspath(root)),
        "require_adapter": settings.require_adapter,
        "chat": settings.chats or None,
        "system_prompt": settings.system_prompt,
        "return_token_ids": settings.return_token_ids or None,
        **{f"input.{name}": value for name, value in asdict(source.options).items()},
        **{name: getattr(engine, name) for name in _ENGINE_SETTINGS},
        # Null at the default, as in a job that began before these settings existed.
        "logprobs_mode": None if engine.logprobs_mode == "raw_logprobs" else engine.logprobs_mode,
        "batch_invariant": engine.batch_invariant or None,
        "mm_processor_kwargs": (source.pictures and engine.mm_processor_kwargs) or None,
        **{
            f"{group}.{name}": value
            for group in OPTION_COLUMNS
            for name, value in settings.defaults(group).items()
        },
    }
    files = [
        {"name": file.name, "sha256": file.digest, "partition": file.partition, "rows": rows}
        for file, rows in zip(source.files, source.counts, strict=True)
    ]
    if source.files[0].format == PICTURES:
        files[0]["pictures"] = True
    modules = settings.lora_modules or {}
    identity = {
        "input": {"name": source.name, "files": files},
        "model": {
            "name": public_name(engine.model),
            "content": model_content(engine.model, engine.revision),
        },
        "settings": values,
        "lora_modules": {name: public_name(os.fspath(at)) for name, at in modules.items()},
    }
    # As it will be once it has been saved and read again.
    return json.loads(json.dumps(identity))


def differences(was: Identity, now: Identity) -> list[str]:
    found = _input_differences(was["input"], now["input"])
    if was["model"]["content"] != now["model"]["content"]:
        old, new = was["model"]["name"], now["model"]["name"]
        found.append(
            f"the model {new} has changed" if old == new else f"the model was {old} and is {new}"
        )
    for name in sorted(was["settings"].keys() | now["settings"].keys()):
        old, new = was["settings"].get(name), now["settings"].get(name)
        if old != new:
            found.append(f"{name} was {_setting(old)} and is {_setting(new)}")
    # A new name is allowed: it is how rows that failed for want of it get retried.
    for name, old in was["lora_modules"].items():
        if old != (new := now["lora_modules"].get(name)):
            found.append(f"the adapter {name!r} was {_setting(old)} and is {_setting(new)}")
    return found


def changed_adapters(summary: Summary, settings: StageSettings) -> dict[tuple[str, str], Stale]:
    """The (name, digest) pairs on committed rows that no longer hold, and what became of each."""
    used = sorted((name, digest) for name, digest in summary.adapters if name and digest)
    if not used:
        return {}
    names, engine = settings.adapter_names(), settings.engine_config()
    sources = AdapterSources(engine.lora_cache_dir, engine.lora_disk_bytes, has_tower(engine))

    def change(label: tuple[str, str]) -> Stale | None:
        name, digest = label
        try:
            request = names.resolve(name)
            now = sources.digest(request.lora_path) if request else "the base model"
        except AdapterError as error:
            return Stale(f"the adapter {name!r} can no longer be read ({error})", readable=False)
        if now == digest:
            return None
        digests = f"its digest was {digest[:12]} and is {now[:12]}"
        return Stale(f"the adapter {name!r} has changed ({digests})", readable=True)

    with ThreadPoolExecutor(4) as pool:
        changes = zip(used, pool.map(change, used), strict=True)
        return {label: what for label, what in changes if what}


def _setting(value: Any) -> str:
    return "not set" if value is None else repr(value) if isinstance(value, str) else shown(value)


def _input_differences(was: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def content(file: Mapping[str, Any] | None) -> Any:
        return file and (file["sha256"], file["partition"], file["rows"])

    if list(map(content, was["files"])) == list(map(content, now["files"])):
        return []
    if [content(file)[:2] for file in was["files"]] == [content(file)[:2] for file in now["files"]]:
        return [READ_DIFFERENTLY]
    if was["name"] != now["name"]:
        return [f"the input was {was['name']} and is {now['name']}, which has other content"]
    if was["files"][0].get("pictures") and now["files"][0].get("pictures"):
        before, after = was["files"][0]["rows"], now["files"][0]["rows"]
        change = (
            "renamed, or replaced by files of other names"
            if before == after
            else f"added or removed (there were {before:,} and are {after:,})"
        )
        return [
            f"pictures in {now['name']} have been {change}, so its rows would have other numbers; "
            "new ones can run from a folder of their own"
        ]
    old, new = ({file["name"]: file for file in each["files"]} for each in (was, now))
    found = [
        f"the input file {name} "
        + ("is new" if name not in old else "is gone" if name not in new else "has changed")
        for name in sorted(old.keys() | new.keys())
        if content(old.get(name)) != content(new.get(name))
    ]
    return [some_of(found, _NAMED_FILES, "; ")] if found else []
