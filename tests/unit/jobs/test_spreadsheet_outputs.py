"""CSV, TSV and Excel outputs lose nothing, and hold no formula."""

import csv
import datetime
import io
import json
import sys
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from openpyxl.utils.escape import unescape

from raylora import ConfigError
from raylora.jobs.writing import check_room, workbook, writer
from raylora.stage.schema import ERROR_COLUMN
from tests.support.committed_jobs import NUM_ROWS, RayWanted, commit, run
from tests.support.committed_jobs import job as job
from tests.unit.jobs.test_inputs import read

KINDS = pytest.mark.parametrize("kind", ["csv", "tsv", "xlsx"])
FORMULAS = ["=1+1", "+1", "-1+1", "@SUM(A1)", "\t=1", "\r=1"]


def write(kind, columns):
    table, notes = pa.table(columns), []
    with open(f"out.{kind}", "wb") as file:
        writer(kind, table.schema, notes.append)([table], file)
    return notes


def cells(kind, sheet="results"):
    if kind == "xlsx":
        rows = openpyxl.load_workbook("out.xlsx")[sheet].values
        return [[unescape(it) if isinstance(it, str) else it for it in row] for row in rows]
    data = Path(f"out.{kind}").read_bytes()
    assert data.startswith(b"\xef\xbb\xbf")
    text = io.StringIO(data[3:].decode(), newline="")
    return list(csv.reader(text, delimiter="\t" if kind == "tsv" else ","))


def column(kind, name):
    header, *rows = cells(kind)
    return [row[header.index(name)] for row in rows]


@KINDS
def test_a_stopped_job_ends_in_one_file_in_input_order(kind):
    output = f"out.{kind}"
    commit(output, [4, 1])
    with pytest.raises(RayWanted):
        run(output)
    assert not Path(output).exists()
    commit(output, [5, 0], [3, 2], errors={2: "AdapterError: gone"})
    assert run(output) == 1
    assert column(kind, "prompt") == [f"p{row}" for row in range(NUM_ROWS)]
    assert column(kind, ERROR_COLUMN)[2] == "AdapterError: gone"
    assert "__row__" not in cells(kind)[0]
    before = Path(output).read_bytes()
    assert run(output) == 1
    assert Path(output).read_bytes() == before
    with pytest.raises(RayWanted):
        run(output, "--retry-failed")
    commit(output, [2])
    assert run(output) == 0
    assert not any(column(kind, ERROR_COLUMN))


@KINDS
def test_an_input_with_no_rows_gives_a_header(kind):
    Path("in.csv").write_text("model,prompt\n")
    assert run(f"out.{kind}") == 0
    [header] = cells(kind)
    assert "generated_text" in header


@KINDS
def test_an_output_is_an_input(kind):
    prompts = ['naïve, "so"\nsaid 😀', " padded ", "a\tb;c", "_x000D_ \x01", "-5", "#N/A", "007"]
    assert write(kind, {"prompt": prompts, "n": range(len(prompts))}) == []
    assert read(f"out.{kind}") == [{"prompt": prompt} for prompt in prompts]


@pytest.mark.parametrize("kind", ["csv", "tsv"])
def test_delimited_text_that_starts_like_a_formula_is_marked(kind):
    texts = [*FORMULAS, "'=1"]
    [note] = write(kind, {"=name": [*texts, "-1.5", "'tis", "a;=1"], "n": [-2.5] * 10})
    assert column(kind, "'=name") == [*(f"'{text}" for text in texts), "-1.5", "'tis", "a;=1"]
    assert set(column(kind, "n")) == {"-2.5"}
    assert '"a;=1"' in Path(f"out.{kind}").read_text()
    assert note.startswith("8 cell(s)")


def test_a_workbook_holds_text_as_text():
    texts = [
        *FORMULAS,
        "#N/A",
        "a\r\nb\x00\x1f\uffff",
        "_x0041_x0042_",
        "_x0041\x01",
        "\x01" * 9000,
    ]
    assert write("xlsx", {"=name": texts}) == []
    sheet = openpyxl.load_workbook("out.xlsx")["results"]
    assert {cell.data_type for cell in sheet["A"]} == {"s"}
    assert column("xlsx", "=name") == texts


@KINDS
def test_any_arrow_type(kind):
    moment = datetime.datetime(2024, 2, 1, 9, 30, tzinfo=datetime.UTC)
    values = [
        (pa.scalar(-3), -3),
        (pa.scalar(-0.25, pa.float16()), -0.25),
        (pa.scalar(True), True),
        (pa.scalar(Decimal("-1.5")), -1.5),
        (pa.scalar(10**15 - 1), 10**15 - 1),
        (pa.scalar(2**64 - 1, pa.uint64()), str(2**64 - 1)),
        (pa.scalar(float("nan")), "nan"),
        (pa.scalar(moment), "2024-02-01T09:30:00+00:00"),
        (pa.scalar(moment.date()), "2024-02-01"),
        (pa.scalar(b"\xff"), "/w=="),
        (pa.scalar([{"a": "é", "b": float("inf")}]), '[{"a": "é", "b": null}]'),
        (pa.scalar([("k", 1)], pa.map_(pa.string(), pa.int8())), '[["k", 1]]'),
        (pa.scalar("x", pa.dictionary(pa.int8(), pa.string())), "x"),
    ]
    write(kind, {f"c{at}": pa.repeat(value, 1) for at, (value, _) in enumerate(values)})
    assert cells(kind)[1] == [cell if kind == "xlsx" else str(cell) for _, cell in values]


def test_a_value_too_long_for_a_cell_is_whole_on_another_sheet():
    texts = ["x" * 32_767, "😀" * 16_384, "=" * 70_000]
    [note] = write("xlsx", {"text": texts})
    assert note.startswith("2 value(s)")
    shown = column("xlsx", "text")
    assert shown[0] == texts[0]
    assert shown[2].startswith("[whole on the sheet 'long values', row 3] ===")
    _, *rows = cells("xlsx", "long values")
    pieces = {address: list(filter(None, rest)) for address, *rest in rows}
    assert {at: "".join(some) for at, some in pieces.items()} == {"A3": texts[1], "A4": texts[2]}
    assert max(len(piece.encode("utf-16-le")) for piece in pieces["A3"]) <= 2 * 32_767


def test_a_table_too_large_for_a_sheet_is_refused_before_computing(monkeypatch, capsys):
    narrow, wide = (pa.schema((str(at), pa.int8()) for at in range(n)) for n in (16_384, 16_385))
    check_room("xlsx", narrow, 1_048_575)
    check_room("csv", wide, 1_048_576)
    for schema, rows in ((narrow, 1_048_576), (wide, 1)):
        with pytest.raises(ConfigError, match="an Excel sheet holds"):
            check_room("xlsx", schema, rows)
    monkeypatch.setattr(workbook, "_MAX_ROWS", NUM_ROWS)
    assert run("out.xlsx") == 2
    assert "the output has 6 rows" in capsys.readouterr().err


def test_a_missing_library_is_named_before_the_input_is_read(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    assert run("out.xlsx", input="absent.csv") == 2
    assert "raylora[excel]" in capsys.readouterr().err


def test_a_batch_is_told_that_it_gets_a_table(capsys):
    request = {"custom_id": "a", "url": "/v1/completions", "body": {"prompt": "x"}}
    Path("batch.jsonl").write_text(json.dumps(request))
    with pytest.raises(RayWanted):
        run("out.csv", input="batch.jsonl")
    assert "Batch output format" in capsys.readouterr().err
