"""Rows with images, in every form that a batch delivers them."""

import asyncio
import base64
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from raylora import RequestError
from raylora.pipeline.faults import name_batch
from raylora.stage.batch import Batch
from raylora.stage.rows import RowReader, describe_row
from raylora.stage.schema import ERROR_COLUMN
from raylora.stage.settings import StageSettings
from raylora.stage.stage import LoRAEngineStage
from tests.support.picture_jobs import QUESTION, chat, picture_job
from tests.support.stage_jobs import job_for
from tests.support.vision import picture, png

PIXELS = np.stack([picture(0), picture(1)])


def url(seed):
    return f"data:image/png;base64,{base64.b64encode(png(seed)).decode()}"


def objects(cells):
    return np.fromiter(cells, object)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("allowed")
    for seed in (0, 1):
        (folder / f"[{seed}] scan.png").write_bytes(png(seed))
    allowed = {"allowed_local_media_path": folder}
    stage = LoRAEngineStage(**picture_job().arguments(engine_kwargs=allowed))

    def results(batch):
        table = asyncio.run(stage(batch))
        names = [name for name in Batch(table).names if name not in Batch(batch).names]
        return pa.table({name: table[name] for name in names}).to_pylist()

    yield results
    stage.shutdown()


def two_rows(**columns):
    asked = {} if "messages" in columns else {"prompt": [QUESTION] * 2}
    return {"model": ["alice", "bob"], **asked, **columns}


def url_chats():
    return [chat({"type": "image_url", "image_url": {"url": url(seed)}}) for seed in (0, 1)]


BATCHES = {
    "bytes": lambda: pa.table(two_rows(image=[png(0), png(1)])),
    "paths": lambda: pa.table(two_rows(images=["[0] scan.png", '["[1] scan.png"]'])),
    "datasets": lambda: pa.table(
        two_rows(image=[{"bytes": png(0), "path": "a"}, {"path": url(1)}])
    ),
    "arrow tensors": lambda: pa.table(
        two_rows(image=pa.FixedShapeTensorArray.from_numpy_ndarray(PIXELS))
    ),
    "one array": lambda: two_rows(image=PIXELS),
    "objects": lambda: two_rows(images=objects([[picture(0)], PIXELS[1:]])),
    "pandas": lambda: pd.DataFrame(two_rows(images=objects([picture(0), PIXELS[1]]))),
    "vllm": lambda: pa.table(
        two_rows(multi_modal_data=[{"image": [png(0)], "video": None}, {"image": [png(1)]}])
    ),
    "ray": lambda: two_rows(multimodal_data=[{"image": picture(0)}, {"image": [picture(1)]}]),
    "parts in arrow": lambda: pa.table(two_rows(messages=url_chats())),
    "parts in pandas": lambda: pa.table(two_rows(messages=url_chats())).to_pandas(),
    "parts in json": lambda: two_rows(messages=[*map(json.dumps, url_chats())]),
    "trl": lambda: pa.table(
        two_rows(messages=[chat({"type": "image"})] * 2, images=[[png(0)], [png(1)]])
    ).to_pandas(),
    "a chat beside its source": lambda: two_rows(messages=url_chats(), image=[png(0), png(1)]),
}


@pytest.mark.parametrize("form", BATCHES)
def test_each_form_equals_peft(run, form):
    alice, bob = run(BATCHES[form]())
    picture_job().assert_exact(alice, "alice", [0])
    picture_job().assert_exact(bob, "bob", [1])


def test_rows_of_several_images_of_none_and_with_their_own_settings(run):
    small = {"size": {"shortest_edge": 256, "longest_edge": 512}}
    columns = {
        "model": ["bob", None, "alice", "bob"],
        "messages": [chat()] * 4,
        "images": [[png(1), png(0)], [png(0)], [], None],
        "mm_processor_kwargs": [None, small, small, None],
    }
    several, resized, *plain = run(pa.table(columns).to_pandas())
    picture_job().assert_exact(several, "bob", [1, 0])
    picture_job().assert_exact(resized, None, [0], **small)
    for row, name in zip(plain, ("alice", "bob"), strict=True):
        picture_job().assert_exact(row, name, [])


def test_a_question_in_text_takes_its_rows_chat_template(run):
    template = "{{ messages[0].content[1].text }}<|vision_start|><|image_pad|><|vision_end|>"
    own, _ = run(two_rows(image=PIXELS, chat_template_kwargs=[{"chat_template": template}] * 2))
    bare = [{"add_special_tokens": False}] * 2
    raw, _ = run(
        two_rows(image=PIXELS, prompt=[f"{QUESTION}<image>"] * 2, tokenization_kwargs=bare)
    )
    assert own[ERROR_COLUMN] == "" and own["prompt_token_ids"] == raw["prompt_token_ids"]


def test_token_ids_take_the_images_of_the_chat_beside_them(run):
    (first, _), batch = run(two_rows(messages=url_chats())), two_rows(messages=url_chats())
    _, bob = run(batch | {"tokenized_prompt": [first["prompt_token_ids"]] * 2})
    picture_job().assert_exact(bob, "bob", [1])


def test_a_bad_row_fails_alone(run):
    causes = {
        "damaged|truncated": {"images": png(0)[:200]},
        "is outside": {"images": "../scan.png"},
        "both 'images' and 'image'": {"images": png(0), "image": png(1)},
        "has 'video', which is not supported": {"multi_modal_data": {"video": [PIXELS]}},
        "must be a mapping": {"multimodal_data": png(0)},
        "'audio', but audio and video are not supported": {"audio": b"RIFF"},
        "'Image', but that is not read": {"Image": png(0)},
        "flat list of numbers": {"images": [1, 2, 3]},
    }
    rows = [*causes.values(), {"images": png(0)}]
    batch = {name: objects(row.get(name) for row in rows) for each in rows for name in each}
    *bad, good = run(batch | {"prompt": [QUESTION] * len(rows), "model": ["bob"] * len(rows)})
    for row, cause in zip(bad, causes, strict=True):
        with pytest.raises(RequestError, match=cause):
            raise RequestError(row[ERROR_COLUMN])
    picture_job().assert_exact(good, "bob", [0])


def test_a_template_needs_a_picture_or_a_field():
    def read(template, **columns):
        return RowReader(StageSettings("model", prompt_template=template)).over(Batch(columns))

    asked = read("Total?", images=[b"a", None], prompt=["unread"] * 2)
    assert asked(0).prompt == {"prompt": "Total?", "images": [b"a"]}
    with pytest.raises(RequestError, match="the row has no image"):
        asked(1)
    assert read("Total? {note}", image=[b"a"], note=[None])(0).prompt["prompt"] == "Total? "
    with pytest.raises(RequestError, match=r"names no column.*no 'images' column.*'photo'"):
        read("Total?", photo=[b"a"])(0)


def test_arrays_as_read_images_names_them_bring_a_warning(caplog):
    stage = LoRAEngineStage(**picture_job().arguments())
    asyncio.run(stage(two_rows(images=PIXELS)))
    assert "read_binary_files" not in caplog.text
    asyncio.run(stage(two_rows(image=PIXELS)))
    stage.shutdown()
    assert caplog.text.count("read_binary_files") == 1


def test_to_a_text_model_the_columns_are_the_users_own(caplog):
    job = job_for("embed")
    stage = LoRAEngineStage(**job.arguments())
    rows = [row | {"image": '["not JSON', "mm_processor_kwargs": "x"} for row in job.rows(2)]
    job.assert_each_once(asyncio.run(stage(pa.Table.from_pylist(rows))).to_pylist(), rows)
    stage.shutdown()
    assert "takes only text, so the column 'image' is only passed through" in caplog.text


def test_a_batch_is_named_without_its_pixels_and_alike_in_every_process():
    def batch():
        turns = chat({"type": "image", "image": picture(0)})
        return Batch({"messages": [turns], "images": [[png(0), url(0)]], "image": PIXELS[:1]})

    first, second = batch(), batch()
    assert name_batch(first) == name_batch(second)
    described = describe_row(first, 0)
    assert " bytes>', '<data URL of " in described and "<array (32, 48, 3)>" in described
    assert "PNG" not in described and "base64" not in described
