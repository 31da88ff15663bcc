"""Chats with images, over HTTP and in an OpenAI Batch file."""

import base64
import logging
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from raylora import LLM, LoRARequest, SamplingParams
from raylora.cli.main import main
from raylora.openai.requests import CHAT, EMBEDDINGS
from tests.support.image_site import image_site, redirect
from tests.support.in_process import engines as engines
from tests.support.in_process import read_jsonl, write_jsonl
from tests.support.serving import served
from tests.support.tiny import tiny_model
from tests.support.vision import make_vlm_adapter, picture, png, tiny_vlm

FAMILY = "qwen2_5_vl"
GREEDY = {"temperature": 0, "max_tokens": 4}
ADAPTERS = {"words": ["language"], "other": ["language"], "eyes": ["tower", "projector"]}


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def chat(*parts):
    """A text stands for an image's URL."""
    parts = [
        {"type": "image_url", "image_url": {"url": part, "detail": "low"}}
        if isinstance(part, str)
        else part
        for part in parts
    ]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def prompt(*seeds):
    """The same chat, as the engine's own callers write it."""
    return {"messages": chat(*[{"type": "image"}] * len(seeds)), "images": [*map(picture, seeds)]}


def seen(answer):
    logprobs = [each.logprob for each in answer.choices[0].logprobs.content]
    return answer.usage.prompt_tokens, answer.lora_digest, logprobs


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed, (name, parts) in enumerate(ADAPTERS.items()):
        make_vlm_adapter(tiny_vlm(FAMILY), root / name, *parts, seed=seed)
    return root


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    photos = tmp_path_factory.mktemp("photos")
    (photos / "inside").mkdir()
    for name in ("inside/a.png", "outside.png"):
        (photos / name).write_bytes(png(1))
    return photos / "inside"


@pytest.fixture(scope="module")
def site():
    with image_site(png(2)) as site:
        yield site


@pytest.fixture(scope="module")
def server(root, photos):
    settings = {
        "allowed_local_media_path": str(photos),
        "allowed_media_domains": ["127.0.0.1"],
        "limit_mm_per_prompt": {"image": 3},
    }
    with served(tiny_vlm(FAMILY), adapters=str(root), engine_kwargs=settings) as server:
        yield server


@pytest.fixture(scope="module")
def expected(root):
    """What `seen` should give, from an engine that is handed the pictures themselves."""
    with LLM(tiny_vlm(FAMILY)) as llm:

        def expected(name, *seeds, **more):
            adapter = None if name == "base" else LoRARequest(name, 1, str(root / name))
            params = SamplingParams(logprobs=0, **GREEDY)
            (output,) = llm.generate([prompt(*seeds) | more], params, adapter)
            (sample,) = output.outputs
            pairs = zip(sample.token_ids, sample.logprobs, strict=True)
            logprobs = pytest.approx([at[token].logprob for token, at in pairs], abs=1e-4)
            return len(output.prompt_token_ids), output.lora_digest, logprobs

        yield expected


def ask(server, name, *parts, **more):
    create = server.openai.chat.completions.create
    return create(model=name, messages=chat(*parts), logprobs=True, **GREEDY, **more)


@pytest.mark.parametrize("name", ["base", "words", "eyes"])
def test_images_of_every_origin_get_the_engines_own_answer(server, expected, photos, site, name):
    urls = data_url(png(0)), (photos / "a.png").as_uri(), redirect(site.url, "/a.png")
    assert seen(ask(server, name, *urls)) == expected(name, 0, 1, 2) != expected(name, 1, 0, 2)
    first, second = (seen(ask(server, name, url)) for url in urls[:2])
    assert first == expected(name, 0) != second == expected(name, 1)


def test_a_stream_has_the_same_answer_and_counts_the_images_tokens(server, expected):
    options = {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = ask(server, "eyes", data_url(png(3)), **options)
    logprobs = [each.logprob for chunk in chunks for each in chunk.choices[0].logprobs.content]
    assert (last.usage.prompt_tokens, last.lora_digest, logprobs) == expected("eyes", 3)


def test_tokenizing_counts_an_image_without_encoding_it(server):
    messages = chat(data_url(png(4)))
    before = server.metric("raylora:images_encoded_total")
    spelt = server.post("/tokenize", model="eyes", messages=messages, return_token_strs=True)
    assert server.metric("raylora:images_encoded_total") == before
    # A token for each 8 x 8 of its 48 x 32 pixels.
    assert spelt["token_strs"].count("<|image_pad|>") == 24
    answer = server.post(CHAT, model="eyes", messages=messages, return_token_ids=True, **GREEDY)
    assert answer["prompt_token_ids"] == spelt["tokens"]
    assert answer["usage"]["prompt_tokens"] == spelt["count"]


def test_an_image_is_encoded_once_for_all_who_leave_the_tower_alone(server):
    (before,) = server.metric("raylora:images_encoded_total")
    for name, passes in (("base", 1), ("words", 1), ("other", 1), ("eyes", 2), ("eyes", 2)):
        ask(server, name, data_url(png(5)))
        assert server.metric("raylora:images_encoded_total") == [before + passes]


def test_a_bad_request_fails_alone_and_is_not_echoed(server, expected, photos, site, caplog):
    good, asked = data_url(png(6)), len(site.asked)
    refused = [
        ([good, data_url(png(6)[:-900])], "damaged"),
        ([good + "!"], "not valid base64"),
        ([good.partition(",")[2]], "if it is base64"),
        ([good] * 4, "limit_mm_per_prompt"),
        ([str(photos.with_name("outside.png"))], "is outside"),
        ([f"{site.alias}/a.png"], "allowed_media_domains"),
        ([good.replace("image/png", "video/mp4")], "video"),
        ([{"type": "input_audio", "input_audio": {"data": good, "format": "wav"}}], "audio"),
        ([{"type": "video_url", "video_url": {"url": good}}], "video"),
        ([{"type": "file", "file": {"file_data": good}}], "'file'"),
        ([{"type": "image_url", "image_url": [good]}], "not list"),
        ([{"type": "image_url", "image_url": {"uri": good}}], "no image"),
        ([{"type": "text", "text": {"url": good}}], "must be text"),
        ([{"type": good}], "has type"),
    ]

    def refusal(number):
        with pytest.raises(openai.BadRequestError) as error:
            ask(server, "words", *refused[number][0], stream=number % 2 == 1)
        return error.value.body["message"], seen(ask(server, "words", good))

    with caplog.at_level(logging.INFO), ThreadPoolExecutor(4) as clients:
        answers = [*clients.map(refusal, range(len(refused)))]
    right = expected("words", 6)
    for (_, cause), (message, beside) in zip(refused, answers, strict=True):
        assert cause in message and len(message) < 500 and beside == right
    assert good[200:240] not in caplog.text and len(site.asked) == asked
    server.wait_for("raylora:adapter_leases", 0)


def test_a_request_cannot_set_how_images_are_read(server):
    body = {"model": "base", "messages": chat(data_url(png(0)))}
    for route in (CHAT, "/tokenize"):
        message = server.refusal(route, 400, mm_processor_kwargs={"max_pixels": 10**9}, **body)
        assert "start the server with --mm-processor-kwargs" in message
    assert server.post("/tokenize", mm_processor_kwargs={}, **body)["count"] > 24


def test_a_model_of_text_refuses_an_image():
    with served(tiny_model()) as server, pytest.raises(openai.BadRequestError, match="image"):
        ask(server, "base", data_url(png(0)))


@pytest.mark.parametrize(
    ("task", "route", "key"),
    [("embed", EMBEDDINGS, "embedding"), ("classify", "/classify", "probs")],
)
def test_a_head_reads_the_image(task, route, key, photos):
    model = tiny_vlm(FAMILY) if task == "embed" else tiny_vlm("gemma3", num_labels=3)
    with LLM(model, task_type=task) as llm:
        outputs = llm.encode([prompt(0), prompt(1)])
    own, other = (torch.as_tensor(each.outputs.data).tolist() for each in outputs)
    with served(model, engine_kwargs={"task": task}) as server:
        body = {"model": "base", "messages": chat(data_url(png(0)))}
        for answer, name in (
            (server.post(route, **body), key),
            (server.post("/pooling", **body), "data"),
        ):
            assert answer["data"][0][name] == pytest.approx(own, abs=1e-5) != other
            assert answer["usage"]["prompt_tokens"] == len(outputs[0].prompt_token_ids)
        messages = chat(str(photos / "a.png"))
        assert "no folder is allowed" in server.refusal(route, 400, model="base", messages=messages)
        sides = {"text_1": "a", "text_2": {"content": body["messages"][0]["content"]}}
        assert "must be text" in server.refusal("/score", 400, model="base", **sides)


def test_a_batch_file_gets_the_same_answers(root, photos, expected, engines):
    smaller = {"mm_processor_kwargs": {"max_pixels": 512}}
    bodies = [
        {"model": "eyes", "messages": chat(data_url(png(0)), (photos / "a.png").as_uri())},
        {"model": "words", "messages": chat(data_url(png(0))), **smaller},
        {"model": "words", "messages": chat(data_url(png(0)[:-900]))},
        {"model": "words", "messages": chat({"type": "input_audio", "input_audio": {}})},
    ]
    lines = [
        {"custom_id": f"r{number}", "url": CHAT, "body": body | GREEDY | {"logprobs": True}}
        for number, body in enumerate(bodies)
    ]
    flags = "--adapters", str(root), "--allowed-local-media-path", str(photos)
    files = write_jsonl("in.jsonl", lines), "out.jsonl"
    assert main(["run", *files, "--model", tiny_vlm(FAMILY), *flags]) == 1
    *answered, damaged, audio = read_jsonl("out.jsonl")
    read = openai.types.chat.ChatCompletion.model_validate
    several, small = (seen(read(each["response"]["body"])) for each in answered)
    assert several == expected("eyes", 0, 1)
    assert small == expected("words", 0, **smaller) != expected("words", 0)
    for line, cause in ((damaged, "damaged"), (audio, "audio")):
        assert line["response"] is None and line["error"]["code"] == "invalid_request"
        assert cause in line["error"]["message"] and len(line["error"]["message"]) < 500
