"""What vLLM reads from a model's files where a script does not say: its task, and how to sample."""

import os
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from raylora.adapters.declared import (
    SEQUENCE_CLASSIFIER,
    TOKEN_CLASSIFIER,
    architecture_of,
    other_head,
)
from raylora.adapters.files import read_json, read_local
from raylora.adapters.sources import fetch_model
from raylora.config import EngineConfig
from raylora.errors import AdapterError
from raylora.model.families import FAMILIES, WRAPPERS
from raylora.model.heads.text_recipe import listed_modules, scores_by_logits, sentence_files
from raylora.params import SamplingParams
from raylora.tasks import TASKS

_SAVED_PARAMS = (
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "temperature"),
    *("top_k", "top_p", "min_p", "skip_special_tokens"),
)


def saved_sampling_values(folder: str) -> dict[str, Any]:
    saved = read_json(partial(read_local, folder), "generation_config.json")
    values = {name: saved.get(name) for name in _SAVED_PARAMS}
    return values | {"max_tokens": saved.get("max_new_tokens")}


def saved_sampling_params(folder: str) -> SamplingParams:
    return SamplingParams.from_mapping(saved_sampling_values(folder))


def candidate_configs(
    model: str | os.PathLike[str], engine_kwargs: Mapping[str, Any]
) -> list[EngineConfig]:
    """One config; or, for an embedder or a reranker that could also generate, one for each."""
    others = dict(engine_kwargs)
    asked = {name: others.pop(name, None) or "auto" for name in ("runner", "convert", "task")}
    # Bad settings are refused before anything is downloaded.
    config = EngineConfig.from_kwargs(model, "generate", others)
    folder = fetch_model(
        config.model, config.lora_cache_dir, revision=config.revision, weights=False
    )
    tasks = _tasks(_declared(folder), **asked)
    if asked["task"] == "score":  # It has been answered, perhaps with embed.
        del asked["task"]
    return [EngineConfig.from_kwargs(model, task, others | asked) for task in tasks]


def _tasks(declared: list[str], runner: str, convert: str, task: str) -> list[str]:
    """Arguments that contradict the choice are refused with the other settings."""
    if task == "score":
        return ["embed" if declared[0] == "embed" and convert != "classify" else "score"]
    for named in (task, convert):
        if named in ("generate", "embed", "classify", "token_classify"):
            return [named]
    if runner == "pooling":
        return ["embed" if declared[0] == "generate" else declared[0]]
    return ["generate"] if runner == "generate" else declared


def _declared(folder: str) -> list[str]:
    """What the model was saved for. If its files are at fault, loading it will say how."""
    read_file = partial(read_local, folder)
    with suppress(AdapterError, OSError), sentence_files():
        fields = read_json(read_file, "config.json")
        model_type, architecture = fields["model_type"], architecture_of(fields)
        decoder = model_type in WRAPPERS or FAMILIES[model_type].decoder
        if architecture.endswith("ForMultipleChoice"):
            return ["score"]
        if architecture.endswith(SEQUENCE_CLASSIFIER):
            return ["classify"]
        if architecture.endswith(TOKEN_CLASSIFIER):
            return ["token_classify"]
        if not decoder:  # With a head of another kind, classify will say why it cannot run.
            return ["classify" if other_head(architecture, TASKS["embed"]) else "embed"]
        if scores_by_logits(read_file):
            return ["score", "generate"]
        headless = architecture.endswith("Model") and "LMHead" not in architecture
        if headless or "Pooling" in dict(listed_modules(read_file)):
            return ["embed", "generate"]
    return ["generate"]
