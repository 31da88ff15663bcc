"""Which head a checkpoint gives a task."""

from raylora.adapters.files import ReadFile
from raylora.tasks import Task


def task_as_saved(task: Task, read_file: ReadFile) -> Task:
    return task
