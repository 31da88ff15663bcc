"""`raylora run` and `raylora sweep` over pictures, with the real engine."""

import base64
import csv
import json
import os
import shutil
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raylora import ConfigError
from raylora.cli.main import main
from raylora.config import EngineConfig
from raylora.jobs.images import with_pictures
from raylora.jobs.inputs.options import ReadOptions
from raylora.jobs.inputs.reading import READ_ERROR, survey
from raylora.jobs.resume.picture_marks import survey_pictures
from raylora.jobs.rows import JobRows
from raylora.stage.schema import ERROR_COLUMN
from tests.support.in_process import engines, read_jsonl, write_jsonl  # noqa: F401
from tests.support.parity import reference
from tests.support.picture_jobs import QUESTION, chat, picture_job
from tests.support.stage_jobs import GREEDY
from tests.support.tiny import tiny_model
from tests.support.vision import encode_with_images, picture, png

pytestmark = pytest.mark.usefixtures("engines")
ASK = ["--prompt-template", QUESTION]


def save(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def run(input, output, *flags, adapters=None):
    job = picture_job()
    flags = ("--sampling-params", json.dumps(GREEDY), *flags)
    root = str(adapters or job.root)
    return main(["run", input, output, "--model", job.model, "--adapters", root, *flags])


def source_of(input, notes=None, for_cluster=False, **options):
    note = ([] if notes is None else notes).append
    source = survey(input, ReadOptions(**options), note=note)
    return with_pictures(source, input, EngineConfig(picture_job().model), note, for_cluster)


def sent(source):
    """The rows as the stage gets them."""
    everything = bytes([255]) * source.num_rows
    tables = JobRows(source).pending(memoryview(everything), False)
    return [row for table in tables for row in table.to_pylist()]


def paths(row):
    return [os.path.relpath(image["path"]) for image in row["images"] or ()]


def test_a_folder_of_pictures_is_run_mended_and_guarded(engines, capsys):  # noqa: F811
    job, adapters = picture_job(), shutil.copytree(picture_job().root, "adapters")
    save({"photos/b.png": png(0)[:200], "photos/_DSC1.PNG": png(1), "photos/c.pdf": b"%PDF-1.4"})
    save({"photos/model=alice/é.png": png(2), "photos/notes.txt": "", "photos/._b.png": ""})

    def again(*flags):
        flags = (*ASK, "--default-adapter", "bob", "--return-token-ids", *flags)
        return run("photos/", "out.jsonl", *flags, adapters=adapters), capsys.readouterr()

    status, printed = again()
    assert status == 1 and "skipped 2 hidden or other file(s): ._b.png, notes.txt" in printed.err
    assert "No chat template" not in printed.out
    rows = read_jsonl("out.jsonl")
    assert [row["image"] for row in rows] == ["_DSC1.PNG", "b.png", "c.pdf", "model=alice/é.png"]
    job.assert_exact(rows[0], "bob", [1])
    job.assert_exact(rows[3], "alice", [2])
    assert rows[1][ERROR_COLUMN] and "a PDF" in rows[2][ERROR_COLUMN]

    save({"photos/b.png": png(0), "photos/c.pdf": png(3)})
    status, printed = again()
    assert status == 0 and "pictures of 2 failed row(s) have changed" in printed.err
    job.assert_exact(read_jsonl("out.jsonl")[1], "bob", [0])
    assert engines[-1].images_encoded == 2

    def refusal(*flags):
        status, printed = again(*flags)
        assert status == 2
        return printed.err

    assert "mm_processor_kwargs was not set" in refusal("--mm-processor-kwargs", "max_pixels=512")
    save({"photos/b.png": png(4)})
    assert "photos/b.png of row 1 has changed" in refusal()
    save({"photos/b.png": png(0)})
    os.rename("photos/b.png", "photos/bb.png")
    assert "have been renamed, or replaced" in refusal()
    os.rename("photos/bb.png", "photos/b.png")
    assert again()[0] == 0 and len(engines) == 2
    save({"adapters/bob/preprocessor_config.json": '{"max_pixels": 512}'})
    assert "the adapter 'bob' has changed" in refusal()


def test_a_tables_rows_read_its_own_folder_and_no_other():
    job, outside = picture_job(), os.path.abspath("secret.png")
    save({"in/2026/scans/0.png": png(0), "in/1.png": png(1), outside: png(2)})
    os.symlink(outside, "in/2026/link.png")
    small = {"size": {"shortest_edge": 256, "longest_edge": 512}}
    rows = [
        {"prompt": QUESTION, "Image": ["scans/0.png", "../1.png"]},
        {"messages": chat({"type": "image", "path": "scans/0.png"}), "mm_processor_kwargs": small},
        *({"prompt": QUESTION, "Image": at} for at in (outside, "../../secret.png", "link.png")),
        {"prompt": QUESTION, "Image": "http://127.0.0.1:9/a.png"},
    ]
    write_jsonl("in/2026/rows.jsonl", [row | {"model": "bob"} for row in rows])
    assert run("in", "out.jsonl", "--return-token-ids") == 1
    several, in_chat, *refused, remote = read_jsonl("out.jsonl")
    job.assert_exact(several, "bob", [0, 1])
    job.assert_exact(in_chat, "bob", [0], **small)
    assert several["Image"] == rows[0]["Image"] and in_chat["messages"] == rows[1]["messages"]
    assert all("is outside" in row[ERROR_COLUMN] for row in refused)
    assert "--allowed-media-domains" in remote[ERROR_COLUMN]

    assert run("in", "out.jsonl", "--return-token-ids", "--allowed-local-media-path", ".") == 1
    for row in read_jsonl("out.jsonl")[2:5]:
        job.assert_exact(row, "bob", [2])


def test_a_datasets_parquet_file_gives_a_csv_without_pixels():
    cells = [{"bytes": png(0), "path": "0.png"}, {"bytes": None, "path": "1.png"}, None]
    pq.write_table(pa.table({"image": cells, "model": ["bob"] * 3}), "in.parquet")
    save({"1.png": png(1)})
    assert run("in.parquet", "out.csv", *ASK, "--return-token-ids") == 1
    *rows, empty = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert json.loads(rows[0]["image"]) == {"bytes": f"<{len(png(0)):,} bytes>", "path": "0.png"}
    assert "in.parquet, row 3: the row has no image" in empty[ERROR_COLUMN]
    for seed, row in enumerate(rows):
        lists = ("prompt_token_ids", "generated_tokens", "logprobs")
        row |= {name: json.loads(row[name]) for name in lists} | {"prompt_logprobs": None}
        picture_job().assert_exact(row, "bob", [seed])


def test_an_openai_batch_with_image_parts():
    save({"1.png": png(1)})
    urls = [f"data:image/png;base64,{base64.b64encode(png(0)).decode()}", "1.png"]
    bodies = [chat({"type": "image_url", "image_url": {"url": url}}) for url in urls]
    lines = [
        {
            "custom_id": at,
            "url": "/v1/chat/completions",
            "body": {"model": "bob", "messages": turns},
        }
        for at, turns in zip("ab", bodies, strict=True)
    ]
    assert run(write_jsonl("in.jsonl", lines), "out.parquet", "--return-token-ids") == 0
    for seed, row in enumerate(pq.read_table("out.parquet").to_pylist()):
        picture_job().assert_exact(row, "bob", [seed])


def test_a_sweep_scores_each_picture_under_each_adapter(capsys):
    job, answer = picture_job(), [{"role": "assistant", "content": "42"}]
    save({"0.png": png(0), "1.png": png(1)})
    rows = [{"messages": chat({"type": "image"}) + answer, "images": [f"{n}.png"]} for n in (0, 1)]
    command = ["sweep", write_jsonl("eval.jsonl", rows), "out.jsonl", "--model", job.model]
    command += ["--adapters", str(job.root), "--report", "report.html"]
    assert main(command) == 0
    results = read_jsonl("out.jsonl")
    assert [row["model"] for row in results] == [None, None, "alice", "alice", "bob", "bob"]
    for at, row in enumerate(results):
        adapter, turns = row["model"] and job.root / row["model"], chat({"type": "image"})
        prompt = encode_with_images(job.model, adapter, turns, [picture(at % 2)])
        peft, ids = reference(job.model, adapter), prompt.token_ids
        first = peft.tokenizer("42", add_special_tokens=False)["input_ids"][0]
        expected = peft.logprobs(ids, 0, len(ids), prompt.pixels)[-1, first]
        assert row["completion_logprobs"][0] == pytest.approx(float(expected), abs=1e-3)
    assert "&lt;1.png&gt; user: &lt;image&gt; What is" in Path("report.html").read_text()
    save({"1.png": png(2)})
    assert main(command) == 2 and "1.png of row 1 has changed" in capsys.readouterr().err


def test_cells_as_spreadsheets_and_pandas_write_them():
    cells = [" a.png ", "scans\\b.png", ["a.png", "b.png"], '["a.png"]', "[1] c.png", None]
    frame = pd.DataFrame({"Photo": cells, "id": range(6), "image": "unread.png"})
    frame.to_csv("in.csv", index=False)
    book = openpyxl.Workbook()
    for row in (["Scans"], [], *csv.reader(Path("in.csv").read_text().splitlines())):
        book.active.append(row)
    book.save("in.xlsx")
    for name in ("in.csv", "in.xlsx"):
        *rows, empty = sent(source_of(name, prompt_template="?", columns={"images": "Photo"}))
        expected = [["a.png"], ["scans/b.png"], ["a.png", "b.png"], ["a.png"], ["[1] c.png"]]
        assert [*map(paths, rows)] == expected and "the row has no image" in empty[READ_ERROR]


def test_bytes_in_a_parquet_chat_and_base64_in_json():
    text = base64.b64encode(png(0)).decode()
    turns = chat({"type": "image", "image": {"bytes": png(0), "path": "a.png"}})
    pq.write_table(pa.table({"messages": [turns]}), "in.parquet")
    assert f"data:image/*;base64,{text}" in sent(source_of("in.parquet"))[0]["messages"]
    rows = [{"prompt": "?", "image": {"bytes": text, "path": None}}, {"prompt": "?", "image": 7}]
    good, bad = sent(source_of(write_jsonl("in.jsonl", rows)))
    assert good["images"][0]["path"].endswith(text) and "line 2: an image is" in bad[READ_ERROR]


def test_a_cluster_is_sent_the_bytes_a_few_rows_at_a_time():
    large = os.urandom(3 << 20)
    save({"in/a.png": large, "b.png": "outside"})
    rows = [{"prompt": "?", "images": "a.png"}] * 9
    rows += [{"messages": chat({"type": "image_url", "image_url": "a.png"})}]
    write_jsonl("in/rows.jsonl", [*rows, {"prompt": "?", "images": "../b.png"}])
    source = source_of("in/rows.jsonl", for_cluster=True)
    tables = list(JobRows(source).pending(memoryview(b"\xff\xff"), False))
    assert [*map(len, tables)] == [3, 3, 3, 2]
    in_chat, refused = tables[-1].to_pylist()
    assert tables[0]["images"][0].as_py() == [{"bytes": large, "path": None}]
    assert base64.b64encode(large).decode() in in_chat["messages"]
    assert "is outside" in refused[READ_ERROR] and refused["prompt"] is None
    assert survey_pictures(source).tuning == {"batch_size": 11, "max_concurrent_batches": 16}
    assert survey_pictures(source_of("in/rows.jsonl")).tuning == {}


def test_which_files_are_rows():
    save({"in/a.jpg": "", "in/labels.csv": "prompt,file_name\nHi,a.jpg\n"})
    os.symlink("nowhere.png", "in/b.png")
    notes = []
    assert paths(sent(source_of("in", notes))[0]) == []
    assert "--format images makes a row of each picture" in notes[0]
    assert "'file_name' is only passed through; --image-column" in notes[1]
    rows = sent(source_of("in", format="images", prompt_template="{image}?"))
    assert [(row["prompt"], *paths(row)) for row in rows] == [
        ("a.jpg?", "in/a.jpg"),
        ("b.png?", "in/b.png"),
    ]
    assert paths(sent(source_of("in/a.jpg", prompt_template="?"))[0]) == ["in/a.jpg"]
    save({os.fsdecode(b"in/caf\xe9.png"): ""})
    with pytest.raises(ConfigError, match=r"caf\\xe9.png is not UTF-8; rename it"):
        source_of("in", format="images", prompt_template="?")


def test_a_column_that_names_pictures_is_noted_whatever_it_is_called():
    rows = [{"prompt": "Rename a.png", "id": 1, "file": None, "pages": [], "text": "a.png is"}]
    rows += [rows[0] | {"file": "scans/A.JPG", "pages": ["1.png"]}]
    source_of(write_jsonl("in.jsonl", rows), notes := [])
    assert [note.split("'")[1] for note in notes] == ["file", "pages"]


@pytest.mark.parametrize(("prompt", "is_plain"), [("What?", False), ("<image>What?", True)])
def test_a_question_that_marks_its_pictures_place_gets_no_template(prompt, is_plain):
    source = source_of(write_jsonl("in.jsonl", [{"prompt": prompt, "image": "a.png"}]))
    assert source.has_plain_prompts() == is_plain


@pytest.mark.parametrize(
    ("input", "flags", "cause"),
    [
        ("photos", [], "say what to ask of each, as in --prompt-template"),
        ("photos", [*ASK, "--model", tiny_model("llama")], "has images, but the model takes none"),
        ("photos", [*ASK, "--language-model-only"], "but --language-model-only is set"),
        ("in.csv", [*ASK, "--model", tiny_model("llama")], "question about images, but the model"),
        ("photos", [*ASK, "--mm-processor-kwargs", "max_soft_tokens=70"], "key 'max_soft_tokens'"),
        ("in.csv", [*ASK, "--mm-processor-kwargs", "min_pixels=0"], "min_pixels must be"),
        ("other.csv", ASK, "name their column with --image-column"),
        ("in.csv", [*ASK, "--image-column", "photo"], "a column named photo"),
    ],
)
def test_what_cannot_work_is_refused_before_any_engine(input, flags, cause, engines, capsys):  # noqa: F811
    save({"photos/a.png": png(0), "in.csv": "image\na.png\n", "other.csv": "photo\na.png\n"})
    assert run(input, "out.csv", "--default-adapter", "bob", *flags) == 2
    assert cause in capsys.readouterr().err and not engines
