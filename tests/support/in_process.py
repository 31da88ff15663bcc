"""The commands with the real stage and engine, in this process in place of Ray."""

import asyncio
import json
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path

import pytest

from raylora.stage.settings import StageSettings
from raylora.stage.stage import LoRAEngineStage


@pytest.fixture
def engines(monkeypatch, tmp_path):
    """Makes `tmp_path` the working folder. Gives the final stats of each engine that was run."""
    finished = []

    def infer_stream(read, num_rows, **arguments):
        own = {field.name for field in fields(StageSettings)}
        stage = LoRAEngineStage(**{name: arguments[name] for name in own & arguments.keys()})
        try:
            for table in read():
                yield asyncio.run(stage(table))
        finally:
            finished.append(stage.stats())
            stage.shutdown()

    @contextmanager
    def connect(*_):
        yield infer_stream

    monkeypatch.setattr("raylora.pipeline.connect.connect", connect)
    monkeypatch.chdir(tmp_path)
    return finished


def write_jsonl(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
