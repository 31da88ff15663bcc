"""What a sweep is asked to do, and the metric that its input calls for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from raylora.errors import ConfigError, some_of
from raylora.jobs.inputs.reading import Note, Source, survey
from raylora.jobs.job import Job, add_pictures
from raylora.params import SamplingParams
from raylora.requests import LIKELIHOOD_COLUMNS
from raylora.stage.evaluation import LABEL_ACCURACY, LOSS, TRUTH_COLUMNS, Metric, fitting_metrics

# Rows times adapters. Ranking holds about 35 bytes for each.
MAX_RESULTS = 100_000_000
_NO_METRIC = (
    "A sweep needs `completion`, or `messages` whose first row ends with the assistant's turn "
    "(loss); `choices` and `answer` (accuracy); `answer` alone (exact_match); or `label` with "
    "--task classify (accuracy). Name such a column with --column, as in --column answer=Expected"
)


@dataclass(frozen=True)
class Sweep:
    job: Job
    # Locations by name.
    adapters: Mapping[str, str]
    # None: the input picks it.
    metric: str | None = None
    score_prompt: bool = False
    eval_batch_size: int | None = None


def read_input(sweep: Sweep, note: Note) -> tuple[Source, Metric]:
    job = sweep.job
    options = replace(job.read_options, task_columns=LIKELIHOOD_COLUMNS + TRUTH_COLUMNS)
    source = survey(job.input, options, job.task or LOSS.task, note)
    if source.is_openai:
        raise ConfigError(f"{source.name} holds OpenAI requests, and no answers. {_NO_METRIC}")
    if source.names_adapters or "model" in source.schema.names:
        raise ConfigError(
            f"{source.name} has a 'model' column, and a sweep gives every row every adapter; "
            "remove or rename that column"
        )
    if not source.num_rows:
        raise ConfigError(f"{source.name} holds no rows")
    if (results := source.num_rows * (len(sweep.adapters) + 1)) > MAX_RESULTS:
        raise ConfigError(
            f"the sweep would have {results:,} results, and the limit is {MAX_RESULTS:,}; use "
            "fewer rows, or --include"
        )
    source = add_pictures(job, source, note)
    chats = (chunk.requests["messages"].drop_null() for chunk in source.chunks())
    has_chats = "messages" in source.columns
    first = next((each[0].as_py() for each in chats if each), None) if has_chats else None
    fitting = fitting_metrics(source.columns, first)
    for metric in [LOSS] * sweep.score_prompt or fitting:
        is_usual = job.task is None and metric != LABEL_ACCURACY
        if (is_usual or job.task == metric.task) and sweep.metric in (None, metric.name):
            return replace(source, task=metric.task), metric
    flags = {"--task": job.task, "--metric": sweep.metric}
    asked = " ".join(f"{flag} {value}" for flag, value in flags.items() if value)
    raise ConfigError(
        f"{source.name} has nothing to rank by{asked and f' under {asked}'}; its columns are "
        f"{some_of(map(repr, source.schema.names), 50)}. {_NO_METRIC}"
    )


def stage_arguments(sweep: Sweep, metric: Metric) -> dict[str, Any]:
    arguments = metric.stage_arguments(sweep.job.stage_arguments)
    if sweep.eval_batch_size and metric != LOSS:
        raise ConfigError(f"--eval-batch-size has no meaning for {metric.name}")
    if arguments.get("sampling_params") and "sampling_params" not in metric.defaults:
        raise ConfigError(
            f"the input is ranked by {metric.name}, which generates nothing, so --max-tokens, "
            "--stop and --sampling-params have no meaning; --metric picks another metric"
        )
    if sweep.score_prompt:
        arguments["tokenization_kwargs"]["score_prompt"] = True
    params = SamplingParams.from_mapping({}, arguments.get("sampling_params"))
    if "sampling_params" in metric.defaults and (not params.greedy or params.n > 1):
        raise ConfigError("exact_match is of one greedy answer; leave temperature and n unset")
    return arguments | {"should_continue_on_error": True}


def what_is_measured(sweep: Sweep, source: Source, metric: Metric) -> str:
    if metric != LOSS:
        how = {"choices": "the likeliest choice", None: "the likeliest label"}[metric.reads]
        how = "a greedy answer" if metric.task == "generate" else how
        return f"The score is the share of rows on which {how} is right."
    of = "whole rows" if sweep.score_prompt else "the completions"
    text = f"Loss is per token of {of}"
    text += f", averaged over batches of {sweep.eval_batch_size}." if sweep.eval_batch_size else "."
    needed = [] if sweep.score_prompt or "completion" in source.columns else ["--score-prompt"]
    needed += [] if sweep.eval_batch_size else ["--eval-batch-size"]
    return text + bool(needed) * f" To match TRL's eval_loss, see {' and '.join(needed)}."
