"""Which head a checkpoint gives a task."""

from contextlib import suppress
from dataclasses import replace

from raylora.adapters.files import ReadFile
from raylora.errors import AdapterError
from raylora.model.heads.text_recipe import scores_by_logits
from raylora.tasks import Task


def task_as_saved(task: Task, read_file: ReadFile) -> Task:
    with suppress(AdapterError):  # The usual head reads the same files, and says what is wrong.
        if task.scores_pairs and scores_by_logits(read_file):
            return replace(task, head="logit_score")
    return task
