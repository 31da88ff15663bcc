"""A job whose pictures are in an object store."""

import json

from raylora.cli.main import main
from tests.support.in_process import engines, read_jsonl  # noqa: F401
from tests.support.picture_jobs import QUESTION, picture_job
from tests.support.stage_jobs import GREEDY
from tests.support.vision import png


def test_a_table_reads_the_pictures_beside_it(bucket, engines, capsys):  # noqa: F811
    job, table = picture_job(), b"image\nscans/0.png\nnone.png\n../1.png\n/1.png\n"
    bucket.put("", {"in/rows.csv": table, "in/scans/0.png": png(0), "1.png": png(1)})
    flags = ["--model", job.model, "--prompt-template", QUESTION, "--return-token-ids"]
    flags += ["--sampling-params", json.dumps(GREEDY)]

    assert main(["run", bucket.uri("in/rows.csv"), "out.jsonl", *flags]) == 1
    good, *bad = read_jsonl("out.jsonl")
    job.assert_exact(good, None, [0])
    for row, cause in zip(
        bad, ("does not exist", "is outside", "no folder is allowed"), strict=True
    ):
        assert cause in row["__inference_error__"]
    assert not bucket.downloads("1.png")

    folder = ["run", bucket.uri("in/scans/"), "folder.jsonl", *flags]
    assert main(folder) == 0
    job.assert_exact(read_jsonl("folder.jsonl")[0], None, [0])
    bucket.put("in/scans", {"0.png": png(2)})
    assert main(folder) == 2
    assert f"s3://{bucket.name}/in/scans/0.png of row 0 has changed" in capsys.readouterr().err
