"""Workbooks as people save them give a clean file's rows, or a message with the cause."""

import datetime
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest
import xlsxwriter

from raylora import ConfigError
from raylora.jobs.inputs.options import ReadOptions
from raylora.jobs.inputs.reading import READ_ERROR, survey
from tests.unit.jobs.test_inputs import CSV, ROWS, read, save
from tests.unit.jobs.test_saved_tables import notes_on

HEADER = ["model", "prompt"]
BODY = [[row.get("model"), row["prompt"]] for row in ROWS]
TABLE = [HEADER, *BODY]
SHEET = "xl/worksheets/sheet1.xml"


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def book(rows=None, edit=None, path="a.xlsx", **sheets):
    """`edit` gets the first sheet and the workbook."""
    Path(path).parent.mkdir(exist_ok=True)
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as workbook:
        for name, table in ({"Data": rows} if rows is not None else sheets).items():
            sheet = workbook.add_worksheet(name)
            for number, row in enumerate(table):
                sheet.write_row(number, 0, row)
        if edit:
            edit(workbook.worksheets()[0], workbook)
    return path


def patched(path, old, new, part=SHEET):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert old in parts[part]
    parts[part] = parts[part].replace(old, new)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in parts.items():
            archive.writestr(name, data)
    return path


def inputs(path, **options):
    chunks = survey(path, ReadOptions(**options)).chunks()
    return [row for chunk in chunks for row in chunk.inputs.to_pylist()]


LAYOUTS = {
    "clean": TABLE,
    "title": [["Questions for May"], ["Exported", datetime.date(2024, 5, 1)], [], *TABLE],
    "title that is a column's name": [["Prompt"], *TABLE],
    "details that name a column": [["Prompt", "version 2"], ["Owner", "Ann"], [], *TABLE],
    "empty rows": [[], HEADER, [], BODY[0], [" ", None], *BODY[1:], [], [" "]],
    "far from A1": [[]] * 80 + [[None, None, *row] for row in TABLE],
    "empty column": [[model, None, prompt, None] for model, prompt in TABLE],
    "loose names": [[" Model", "PROMPT\n"], *BODY],
    "repeated header": [HEADER, BODY[0], HEADER, *BODY[1:]],
    "note at the side": [*TABLE, [None, None, None, "check these"]],
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_gives_the_rows_of_a_clean_csv(tmp_path, name):
    path, clean = book(LAYOUTS[name]), save(tmp_path, "a.csv", CSV)
    assert read(path) == read(clean) == ROWS
    assert inputs(path) == inputs(clean)


def test_what_is_skipped_is_noted():
    [note] = notes_on(book(LAYOUTS["title"]))
    assert "sheet 'Data', row 4 is the header" in note
    [note] = notes_on(book(LAYOUTS["note at the side"]))
    assert "row 5: skipped" in note
    assert notes_on(book(LAYOUTS["far from A1"])) == []


def test_a_row_that_resembles_a_header_drops_no_row_above_it():
    path = book([["prompt", "topic"], ["a", "b"], ["prompt", "model"]])
    assert read(path) == [{"prompt": "a"}, {"prompt": "prompt"}]
    assert "if row 3 is" in notes_on(path)[0]


def test_merged_titles_and_adapters():
    def merge(sheet, _):
        sheet.merge_range("A1:B2", "Prompt")
        sheet.merge_range("A4:A6", "alice")

    path = book([[], [], HEADER, [None, "a"], [], [None, "b"], [None, "c"]], merge)
    alice = [{"model": "alice", "prompt": prompt} for prompt in "ab"]
    assert read(path) == [*alice, {"prompt": "c"}]


def test_a_column_with_values_and_no_name_is_kept():
    path = book([[None, "prompt"], [1, "a", "x"]])
    assert inputs(path) == [{"prompt": "a", "column_1": "1", "column_3": "x"}]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (42, None, "42"),
        (-1.5, "0.00", "-1.5"),
        (0.1 + 0.7, None, "0.8"),
        (123456789012345, None, "123456789012345"),
        (7, "000", "007"),
        (0, None, "0"),
        (False, None, "FALSE"),
        (datetime.date(2024, 2, 1), "dd/mm/yy", "2024-02-01"),
        (datetime.datetime(2024, 2, 1, 9, 30), "dd/mm/yy hh:mm", "2024-02-01T09:30:00"),
        (datetime.time(9, 30), "hh:mm", "09:30:00"),
        (1.5, "[h]:mm", "36:00:00"),
        ("a\r\nb\x0b", None, "a\nb\x0b"),
        ("spells _x000D_ and x005F_", None, "spells _x000D_ and x005F_"),
        ("#N/A", None, "#N/A"),
    ],
)
def test_a_cell_is_text(value, number_format, text):
    def write(sheet, workbook):
        sheet.write(1, 0, value, workbook.add_format({"num_format": number_format or "General"}))

    assert read(book([["prompt"]], write)) == [{"prompt": text}]


def test_numbers_name_adapters_and_set_parameters():
    path = patched(book([[*HEADER, "temp"], [7, 42, 0.5]]), b"<v>7</v>", b"<v>7.0</v>")
    [row] = read(path, param_columns={"temperature": "temp"})
    assert row == {"model": "7", "prompt": "42", "sampling_params": '{"temperature": 0.5}'}


def test_rich_text_and_escaped_halves_of_a_character():
    def write(sheet, workbook):
        sheet.write_rich_string(1, 0, "a ", workbook.add_format({"bold": True}), "bold", " SMILE")

    path = patched(book([["prompt"]], write), b"SMILE", b"_xD83D__xDE00_", "xl/sharedStrings.xml")
    assert read(path) == [{"prompt": "a bold 😀"}]


@pytest.mark.parametrize("claimed", [b"A1", b"A1:XFD1048576"])
def test_the_saved_dimensions_are_not_trusted(claimed):
    assert read(patched(book(TABLE), b"A1:B4", claimed)) == ROWS


def test_a_formula_gives_its_saved_value():
    def write(sheet, _):
        sheet.write_formula("A2", '=""', None, "EMPTY")
        sheet.write_formula("B2", '="a"&"b"', None, "ab")

    assert read(patched(book([HEADER], write), b"EMPTY", b"")) == [{"prompt": "ab"}]


def test_a_calculated_zero_is_a_value():
    path = patched(book([HEADER, [None, "=1-1"]]), b' fullCalcOnLoad="1"', b"", "xl/workbook.xml")
    assert read(path) == [{"prompt": "0"}]


def without_values(rows):
    workbook = openpyxl.Workbook()
    workbook.active.title = "Data"
    for row in rows:
        workbook.active.append(row)
    workbook.save("a.xlsx")
    return "a.xlsx"


@pytest.mark.parametrize("write", [without_values, book], ids=["no value", "placeholder"])
def test_a_formula_that_was_never_calculated(write):
    for row, name in ((["=C1", "a"], "model"), ([None, "=C1"], "prompt")):
        with pytest.raises(ConfigError, match=f"'Data', row 3: '{name}' is a formula with no sav"):
            survey(write([HEADER, BODY[0], row]))
    with pytest.raises(ConfigError, match="row 1: a column's name is a formula"):
        survey(write([["=Z1", "prompt"], BODY[0]]))
    path = write([["prompt", "size"], ["a", "=LEN(A2)"], ["b", "=LEN(A3)"]])
    assert inputs(path) == [{"prompt": "a", "size": None}, {"prompt": "b", "size": None}]
    [note] = notes_on(path)
    assert "row 2: 'size' is a formula" in note


def test_an_error_cell_fails_its_row_if_it_bears_on_the_request():
    path = without_values([[*HEADER, "x"], ["#N/A", "a"], ["bob", "#REF!"], ["bob", "c", "#N/A"]])
    assert read(path) == [
        {READ_ERROR: "a.xlsx, sheet 'Data', row 2: 'model' holds the error #N/A"},
        {READ_ERROR: "a.xlsx, sheet 'Data', row 3: 'prompt' holds the error #REF!"},
        {"model": "bob", "prompt": "c"},
    ]
    assert [row["prompt"] for row in inputs(path)] == ["a", "#REF!", "c"]


def hide(sheet, workbook):
    workbook.worksheets()[1].activate()
    sheet.hide()


def test_the_one_visible_sheet_with_prompts_is_read():
    glossary = [["Column", "Meaning"], ["model", "the adapter"], ["prompt", "what to ask"], ["end"]]
    others = {"Notes": [["Fill in the prompt"]], "Help": glossary, "Blank": [HEADER], "Empty": []}
    path = book(None, hide, Old=[HEADER, ["x", "y"]], **others, Data=TABLE)
    assert read(path) == ROWS
    assert "read the sheet 'Data', and not 'Old', 'Notes'" in notes_on(path)[0]
    assert read(path, sheet="old") == [{"model": "x", "prompt": "y"}]


def test_the_choice_between_sheets_is_the_users():
    path = book(May=TABLE, Notes=[["x"]], June=[["prompt"], ["a"]])
    with pytest.raises(ConfigError, match=r"several sheets with prompts: 'May', 'June'.*--sheet"):
        survey(path)
    assert read(path, sheet="June") == [{"prompt": "a"}]
    with pytest.raises(ConfigError, match="no sheet 'July'; it has 'May', 'Notes', 'June'"):
        read(path, sheet="July")
    with pytest.raises(ConfigError, match=r"only on hidden sheets: 'Old'.*--sheet"):
        survey(book(None, hide, Old=TABLE, Notes=[["x"]]))


def test_a_missing_or_doubled_column_is_named(tmp_path):
    path = book([["Survey"], ["Tenant", "Question"], ["a", "b"]])
    with pytest.raises(ConfigError, match=r"row 2 has 'Tenant', 'Question'.*--prompt-column"):
        survey(path)
    columns = {"prompt": "question", "model": "tenant"}
    assert read(path, columns=columns) == [{"model": "a", "prompt": "b"}]
    with pytest.raises(ConfigError, match=r"sheet 'A', row 2 has 'x', 'y'.*--prompt-column"):
        survey(book(A=[["Title"], ["x", "y"]], B=[["z"]]))
    with pytest.raises(ConfigError, match="sheet 'Data', row 1: the columns 'model' and 'Model'"):
        survey(book([[*HEADER, "Model"]]))
    with pytest.raises(ConfigError, match="--sheet has no meaning"):
        read(save(tmp_path, "a.csv", CSV), sheet="Data")


def test_a_folder_of_workbooks(tmp_path):
    book(TABLE, path="in/a.xlsx")
    book([["prompt"], ["b"]], path="in/model=bob/b.XLSM")
    save(tmp_path, "in/~$a.xlsx", "Excel's lock file")
    expected = [*ROWS, {"model": "bob", "prompt": "b"}]
    assert read("in") == read((tmp_path / "in").as_uri()) == expected
    save(tmp_path, "in/export.csv", "prompt\nc\n")
    assert read("in") == [{"prompt": "c"}]
    assert "skipped 2 file(s)" in notes_on("in")[0]
    assert read("in", format="xlsx") == expected


def test_files_that_cannot_be_read_are_refused_with_the_cause(tmp_path):
    whole = Path(book(TABLE)).read_bytes()
    files = [
        ("a.xlsx", b"", "damaged"),
        ("a.xlsx", CSV, "not an .xlsx workbook"),
        ("a.xlsx", whole[: len(whole) // 2], "damaged"),
        ("a.xlsx", b"\xd0\xcf\x11\xe0" + bytes(600), "encrypted"),
        ("a.xls", b"", "save it as .xlsx"),
        ("a.ods", b"", "save it as .xlsx"),
        ("a.csv", whole, "--format xlsx"),
    ]
    for name, content, cause in files:
        with pytest.raises(ConfigError, match=cause):
            survey(save(tmp_path, name, content))
    assert read("a.csv", format="xlsx") == ROWS
    with pytest.raises(ConfigError, match="damaged"):
        survey(patched(book(TABLE), b"</sheetData>", b"<row>"))
    with pytest.raises(ConfigError, match=r"unpacks to 41,9.* bytes, and the limit"):
        survey(patched(book(TABLE), b"<sheetData>", b"<sheetData>" + b" " * (40 << 20)))


def test_a_missing_library_names_its_extra(monkeypatch):
    path = book(TABLE)
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ConfigError, match=r"raylora\[excel\]"):
        survey(path)
