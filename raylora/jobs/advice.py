"""What to do about answers that count as successes and are not what anyone wanted."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from raylora.adapters.files import SENTENCE_CONFIG_FILE, ReadFile, json_object, read_local
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.errors import RayLoRAError
from raylora.images.slots import MARKER
from raylora.jobs.inputs.reading import Source
from raylora.jobs.resume.summary import Summary
from raylora.params import SamplingParams
from raylora.stage.settings import StageSettings

# Each is read whole to look for a template, so only the busiest are.
_ADAPTERS_LOOKED_AT = 3
_SETTINGS_FILES = ("tokenizer_config.json", "chat_template.json")


@dataclass(frozen=True)
class Advice:
    # Plain text went to a model or an adapter that has a chat template.
    chat_template_unused: bool = False
    advice: list[str] = field(default_factory=list)


def advise(summary: Summary, source: Source, settings: StageSettings) -> Advice:
    task = settings.task
    if task.head == "embedding" or task.labels_tokens or summary.rows == summary.failed_rows:
        return Advice()
    unused = False
    # Advice that cannot be had must not fail a finished job.
    with suppress(RayLoRAError, OSError):
        folders = _folders(summary, settings)
        is_raw = not settings.chats
        unused = is_raw and any(map(_has_template, folders)) and source.has_plain_prompts()
    return Advice(unused, list(_sentences(summary, source, settings, unused)))


def _sentences(
    summary: Summary, source: Source, settings: StageSettings, template_unused: bool
) -> Iterator[str]:
    if template_unused and not settings.task.generates:
        yield (
            "No chat template was applied to the rows that give text: the model has one. A head "
            "that was trained on chats, as most reward models are, needs a `messages` column that "
            "holds the answer too."
        )
    if not settings.task.generates:
        return
    defaults = settings.defaults("sampling_params")
    if template_unused:
        remedy = (
            "send `messages` to /v1/chat/completions"
            if source.is_openai
            else "pass --chat and name a new output, or give a `messages` column"
        )
        which = f" with no picture, or with {MARKER} in it" if source.pictures else ""
        yield (
            f"No chat template was applied to the rows that give `prompt` text{which}: the model "
            f"has one. Unless the text is formatted already, or is meant to be continued, {remedy}."
        )
    if summary.empty_answers:
        cause = (
            "detokenize is false, so there are only generated_tokens"
            if defaults.get("detokenize") is False
            else "the model ended at once, or met a stop string. Give prompts the format that it "
            "was trained on, check --stop, or set min_tokens in --sampling-params"
        )
        yield f"{summary.empty_answers:,} answer(s) are empty: {cause}."
    if summary.cut_off_answers:
        limit = defaults.get("max_tokens", SamplingParams.max_tokens)
        flag = f"--max-tokens (it is {limit:,})" if limit else "--max-tokens"
        yield (
            f"{summary.cut_off_answers:,} answer(s) were cut off (finish_reason is 'length'). "
            f"Raise {flag}, a row's own max_tokens or --max-model-len, and name a new output."
        )


def _has_template(read: ReadFile) -> bool:
    if read(SENTENCE_CONFIG_FILE):  # That library's own rules say when its template applies.
        return False
    return bool(read("chat_template.jinja")) or any(
        json_object({name: read(name) or b"{}"}, name).get("chat_template")
        for name in _SETTINGS_FILES
    )


def _folders(summary: Summary, settings: StageSettings) -> Iterator[ReadFile]:
    """The base's. Where answers look wrong, also adapters', which may bring their own template."""
    engine = settings.engine_config()
    model, revision = (
        (engine.tokenizer, None) if engine.tokenizer else (engine.model, engine.revision)
    )
    base = fetch_model(os.fspath(model), engine.lora_cache_dir, revision=revision, weights=False)
    yield partial(read_local, base)
    if summary.empty_answers or summary.cut_off_answers:
        sources = AdapterSources(engine.lora_cache_dir, engine.lora_disk_bytes)
        for (name, _), _ in summary.adapters.most_common(_ADAPTERS_LOOKED_AT):
            if request := settings.adapter_names().resolve(name):
                yield sources.read(request.lora_path).contents.get
