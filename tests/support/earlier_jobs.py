"""A job's state as 0.1.0 left it, for inputs and tasks that tests/released/ has none of."""

import json
import os

import pyarrow as pa

from raylora.jobs.inputs.reading import ROW, survey
from raylora.jobs.resume.identity import identify
from raylora.jobs.resume.output import Output
from raylora.stage.schema import ERROR_COLUMN, PARSED_COLUMNS, output_schema
from raylora.stage.settings import StageSettings

_COMMON = {
    "num_input_tokens": pa.int64(),
    "lora_name": pa.string(),
    "lora_digest": pa.string(),
    ERROR_COLUMN: pa.string(),
}
RESULTS = {
    "generate": pa.schema(f for f in output_schema("generate") if f.name not in PARSED_COLUMNS),
    "classify": pa.schema({"probs": pa.list_(pa.float32()), "label": pa.string(), **_COMMON}),
    "score": pa.schema({"score": pa.float32(), **_COMMON}),
}


def begun_by_the_release(input, output, model, adapters, task, rows, inputs=None, count=None):
    """`inputs` and `count` are the columns and the number of rows that it read, if not today's."""
    source = survey(str(input), task=task)
    settings = StageSettings(os.path.abspath(model), task, os.path.abspath(adapters))
    identity = identify(source, settings)
    identity["input"]["files"][0]["rows"] = count or source.num_rows
    schema = pa.schema([*(inputs or source.schema), *RESULTS[task], (ROW, pa.int64())])
    table = pa.Table.from_pylist([{ERROR_COLUMN: "", **row} for row in rows], schema)
    place = Output(str(output))
    with place.open(identity) as owned:
        owned.parts.commit(table)
    state = {
        "format": 1,
        "raylora": "0.1.0",
        "identity": identity,
        "written": [],
        "published": None,
    }
    place.job_file.write(json.dumps(state).encode(), place.state)
    return table
