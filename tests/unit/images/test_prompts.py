"""The forms in which a prompt has images, and the rows that are refused."""

import base64
import json

import numpy as np
import pytest

from raylora import LLM, RequestError, SamplingParams
from tests.support.adapter_files import request
from tests.support.image_rows import IMAGE, Case, asking, check_cases, first_logprobs, vlm
from tests.support.parity import LOGPROB_TOLERANCE, reference
from tests.support.scheduling import greedy
from tests.support.tiny import tiny_model
from tests.support.vision import (
    assert_exact_with_images,
    encode_with_images,
    make_vlm_adapter,
    picture,
    png,
)

FAMILY = "qwen2_5_vl"
PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
CHAT, PNG = asking(IMAGE, "What?"), png(1)
BASE64 = base64.b64encode(PNG).decode()
URL = f"data:image/png;base64,{BASE64}"
ONE = greedy(1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    (path := tmp_path_factory.mktemp("pictures") / "a.png").write_bytes(PNG)
    return path.parent


@pytest.fixture(scope="module")
def llm(folder):
    limits = {"limit_mm_per_prompt": {"image": 3}, "max_model_len": 120}
    with LLM(vlm(FAMILY), allowed_local_media_path=str(folder), **limits) as llm:
        yield llm


def chat(part):
    return {"messages": asking(part, "What?")}


def user(text, **others):
    return {"messages": [{"role": "user", "content": text}], **others}


def test_every_form_is_the_same_row(llm, folder):
    (expected,) = check_cases(llm, vlm(FAMILY), [Case(None, CHAT, [PNG])], tokens=1)
    tokenizer, text = llm.get_tokenizer(), expected.prompt
    assert text.count("<|image_pad|>") == 1
    ids = tokenizer.encode(text, add_special_tokens=False)
    forms = [
        chat({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}),
        chat({"type": "input_image", "image_url": (folder / "a.png").as_uri()}),
        chat({"image_url": URL}),
        chat({"type": "image_pil", "image_pil": picture(1)}),
        chat({"type": "image", "image": np.asarray(picture(1)), "text": None}),
        chat({"type": "image", "path": "a.png"}),
        chat({"type": "image", "base64": BASE64}),
        {"messages": json.dumps(asking({"type": "image", "url": URL}, "What?"))},
        {"messages": np.array([{"role": "user", "content": np.array(CHAT[0]["content"])}])}
        | {"images": np.array([PNG], object)},
        chat({"type": "image", "image": {"bytes": None, "path": None}}) | {"images": [PNG]},
        user("What?", images=PNG),
        user("<image>What?", images=[{"bytes": PNG, "path": None}]),
        {"prompt": "What?", "images": [folder / "a.png"]},
        {"prompt": "What?", "image": PNG},
        {"prompt": text, "multi_modal_data": {"image": picture(1), "video": []}},
        {"prompt": text.replace(PLACEHOLDER, "<image>"), "images": [PNG]},
        {"prompt_token_ids": ids, "multi_modal_data": {"image": [PNG]}},
        {"prompt_token_ids": ids, **chat({"type": "image", "url": URL})},
        {"prompt_token_ids": expected.prompt_token_ids, "images": [PNG]},
    ]
    for form, output in zip(forms, llm.generate(forms, ONE), strict=True):
        assert output.prompt_token_ids == expected.prompt_token_ids, str(form)[:200]
        assert first_logprobs(output) == pytest.approx(first_logprobs(expected), abs=1e-4)


def test_images_keep_their_order_over_turns_and_forms(llm):
    own = {"type": "image", "image": png(2)}
    turns = [*asking(IMAGE, "A"), {"role": "assistant", "content": "B"}]
    prompt = {"messages": turns + asking(own, IMAGE), "images": [png(1), png(3, (9, 40))]}
    (output,) = llm.generate(prompt, ONE)
    images = [png(1), png(2), png(3, (9, 40))]
    assert_exact_with_images(output, vlm(FAMILY), None, turns + asking(IMAGE, IMAGE), images)


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (40, 3)])
def test_a_picture_whose_side_could_be_taken_for_its_channels(llm, size):
    check_cases(llm, vlm(FAMILY), [Case(None, CHAT, [png(4, size)])], tokens=1)


def test_settings_change_the_tokens_and_the_cache_key(llm):
    small, prompt = {"size": {"shortest_edge": 64, "longest_edge": 256}}, {"images": [PNG]}
    prompt |= {"messages": CHAT}
    rows = [prompt, prompt | {"mm_processor_kwargs": {"max_pixels": 256, "fps": 2}}]
    outputs = llm.generate(rows, ONE, mm_processor_kwargs=small)
    for output in outputs:
        assert_exact_with_images(output, vlm(FAMILY), None, CHAT, [PNG], mm_processor_kwargs=small)
    assert len(llm.generate(prompt, ONE)[0].prompt_token_ids) > len(outputs[0].prompt_token_ids)


def test_gemma_3_pans_and_scans():
    model, wide = vlm("gemma3"), png(5, (96, 32))
    settings = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    with LLM(model, mm_processor_kwargs=settings, max_num_batched_tokens=5) as llm:
        (output,) = llm.generate({"messages": CHAT, "images": [wide]}, ONE)
    assert len(output.prompt_token_ids) > 4 * 16
    assert_exact_with_images(output, model, None, CHAT, [wide], mm_processor_kwargs=settings)


def test_samples_prompt_logprobs_and_likelihoods(llm, tmp_path):
    model = vlm(FAMILY)
    adapter = make_vlm_adapter(model, tmp_path, "language", "tower")
    prompt = {"messages": CHAT, "images": [PNG]}
    params = SamplingParams(n=2, top_k=1, max_tokens=2, logprobs=1, prompt_logprobs=1)
    (output,) = llm.generate(prompt, params, request(adapter))
    assert_exact_with_images(output, model, adapter, CHAT, [PNG])

    (scored,) = llm.likelihood({"prompt": "What?", "images": [PNG]}, "A cat", request(adapter))
    pixels, start = (
        encode_with_images(model, adapter, CHAT, [PNG]).pixels,
        len(output.prompt_token_ids),
    )
    assert scored.prompt_token_ids == output.prompt_token_ids
    rows = reference(model, adapter).logprobs(
        output.prompt_token_ids + scored.token_ids, pixels=pixels
    )
    expected = [float(rows[at, token]) for at, token in enumerate(scored.token_ids, start - 1)]
    assert scored.logprobs == pytest.approx(expected, abs=LOGPROB_TOLERANCE)


REFUSED = [
    (user("What?", images=[PNG] * 4), "has 4 images, and the limit is 3"),
    (user("What?", images=[PNG, PNG[:200]]), "image 2 of 2: the image is damaged"),
    (user("What?", images=["../b.png"]), "is outside"),
    (user("What?", images=[7]), "an image is bytes"),
    (user("What?", images=[png(1, (900, 2))]), "cannot take an image of 900 x 2"),
    (user("<image><image>", images=[PNG]), "2 place(s)"),
    ({"messages": CHAT}, "1 place(s) for an image that they do not hold, and 0"),
    (chat({"type": "image", "url": URL}) | {"images": [PNG]}, "0 place(s)"),
    (chat({"type": "input_image", "file_id": "f"}), "no image"),
    (user(PLACEHOLDER, images=[PNG]), "has 2 of the placeholder"),
    ({"prompt_token_ids": [5, 6], "images": [PNG]}, "has 0 of the placeholder"),
    ({"messages": [{"role": "system", "content": "A"}], "images": [PNG]}, "no user's turn"),
    (user("A", images=[PNG], multi_modal_data={"image": PNG}), "both images and multi_modal"),
    (user("A", multi_modal_data={"video": [PNG]}), "has 'video', which is not supported"),
    (chat({"type": "input_audio", "input_audio": {}}), "audio is not supported"),
    (chat({"video_url": "a.mp4"}), "video is not supported"),
    (user("A", images=[PNG], mm_processor_kwargs={"max_pixel": 9}), "did you mean 'max_pixels'"),
    (user("A", images=[PNG], mm_processor_kwargs={"min_pixels": 10**10}), "min_pixels must be"),
    (user("A", images=[PNG], mm_processor_kwargs={"patch_size": 2}), "tower takes only 4"),
    (user("A", images=[PNG], mm_processor_kwargs={"do_resize": "x"}), "the image processor cannot"),
    (
        user("A", images=[PNG], mm_processor_kwargs={"min_pixels": 10**4, "max_pixels": 10**5}),
        "make them smaller with mm_processor_kwargs",
    ),
]


def test_a_bad_row_fails_alone(llm):
    prompts = [*(prompt for prompt, _ in REFUSED), {"messages": CHAT, "images": [PNG]}]
    *errors, output = llm.generate(prompts, ONE, return_exceptions=True)
    for error, (_, cause) in zip(errors, REFUSED, strict=True):
        assert isinstance(error, RequestError) and cause in str(error), (cause, error)
    assert_exact_with_images(output, vlm(FAMILY), None, CHAT, [PNG])


def test_truncation_cuts_text_and_never_an_image(llm):
    prompt = {"messages": asking("word " * 40, IMAGE, "What?"), "images": [PNG]}
    (output,) = llm.generate(prompt, ONE, tokenization_kwargs={"max_length": 60})
    assert len(output.prompt_token_ids) == 60
    with pytest.raises(RequestError, match="truncation cannot cut an image"):
        llm.generate(prompt, ONE, tokenization_kwargs={"max_length": 30})


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        (lambda: tiny_model("llama"), {}, "takes only text"),
        (lambda: vlm(FAMILY), {"language_model_only": True}, "language_model_only"),
    ],
)
def test_an_engine_that_takes_no_images_says_so(model, settings, cause):
    with LLM(model(), **settings) as llm:
        assert not llm.takes_images
        rows = [chat({"type": "image", "url": URL}), user("Hi", images=[], multi_modal_data={})]
        error, output = llm.generate(rows, ONE, return_exceptions=True)
    assert cause in str(error) and output.outputs
