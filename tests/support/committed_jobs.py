"""A job whose results are committed by hand, so that no Ray or model is needed."""

import os
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raylora.adapters.sources import AdapterSources
from raylora.cli.main import main
from raylora.jobs.inputs.reading import ROW, survey
from raylora.jobs.resume.identity import identify
from raylora.jobs.resume.output import Output
from raylora.jobs.rows import JobRows
from raylora.stage.schema import ERROR_COLUMN
from raylora.stage.settings import StageSettings

NUM_ROWS = 6


class RayWanted(BaseException):
    """The job got as far as having rows to compute."""


@pytest.fixture(autouse=True)
def job(tmp_path, monkeypatch):
    """Files that identify a job. No model is loaded from them."""

    def connect(*arguments):
        raise RayWanted

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("raylora.pipeline.connect.connect", connect)
    files = {
        "in.csv": "model,prompt\n" + "".join(f"alice,p{row}\n" for row in range(NUM_ROWS)),
        "model/config.json": "{}",
        "model/model.safetensors": "base",
        "adapters/alice/adapter_config.json": "{}",
        "adapters/alice/adapter_model.safetensors": "alice",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def run(output="out", *flags, input="in.csv"):
    return main(["run", input, output, "--model", "model", "--adapters", "adapters", *flags])


@contextmanager
def opened(output="out"):
    settings = StageSettings(os.path.abspath("model"), "generate", os.path.abspath("adapters"))
    with Output(output).open(identify(survey("in.csv"), settings)) as owned:
        yield owned


def results(rows, errors=None, names=None):
    errors, digest = (
        errors or {},
        AdapterSources(None, None).digest(os.path.abspath("adapters/alice")),
    )

    def result(row):
        if row in errors:
            return {ERROR_COLUMN: errors[row]}
        counts = {"num_input_tokens": 2, "num_generated_tokens": 3}
        name = names[row] if names else "alice"
        return {ERROR_COLUMN: "", "lora_name": name, "lora_digest": digest, **counts}

    values = [{ROW: row, "prompt": f"p{row}", **result(row)} for row in rows]
    return pa.Table.from_pylist(values, JobRows(survey("in.csv")).schema)


def commit(output, *parts, errors=None):
    with opened(output) as owned:
        for rows in parts:
            owned.parts.commit(results(rows, errors))


def committed(folder="out"):
    return sorted(pq.read_table(folder)[ROW].to_pylist())
