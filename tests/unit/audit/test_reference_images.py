"""The reference on images, against what a user of transformers and PEFT would run."""

import base64

import peft
import pytest
import torch

from raylora.reference import Reference, Row
from tests.support.adapter_files import copy, edit_tensors
from tests.support.parity import reference
from tests.support.tiny import load_base
from tests.support.vision import (
    VLMS,
    encode_with_images,
    make_vlm_adapter,
    picture,
    png,
    tiny_vlm,
)

IMAGE = {"type": "image"}


def user(*parts):
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return [{"role": "user", "content": content}]


MESSAGES = user("Is ", IMAGE, " like ", IMAGE, "?")
PICTURES = [picture(0), picture(1, (24, 40))]


@pytest.mark.filterwarnings("ignore:`past_key_values`")
@pytest.mark.parametrize("family", VLMS)
def test_it_equals_generate_even_past_a_generated_image_token(family, tmp_path):
    model = tiny_vlm(family)
    adapter = make_vlm_adapter(model, tmp_path, "language", "tower", "projector")
    own = reference(model, adapter)
    text = own.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    inputs = own.images.processor({})(
        text=[text], images=[PICTURES], add_special_tokens=False, return_tensors="pt"
    )
    prompt = encode_with_images(model, adapter, MESSAGES, PICTURES)
    assert prompt.token_ids == inputs["input_ids"][0].tolist()

    forced = [40, prompt.pixels.token_id, 41, 42]
    generated = peft.PeftModel.from_pretrained(load_base(model), adapter).generate(
        **inputs,
        max_new_tokens=4,
        prefix_allowed_tokens_fn=lambda _, ids: [forced[len(ids) - len(prompt.token_ids)]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    expected = torch.cat(generated.logits).log_softmax(-1)
    for count in (2, 4):
        actual = own.logprobs(prompt.token_ids + forced[: count - 1], count, pixels=prompt.pixels)
        torch.testing.assert_close(actual, expected[:count], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "new", "old"),
    [
        ("gemma3", "model.model.vision_tower.", "model.vision_tower.vision_model."),
        ("gemma3", "model.model.multi_modal", "model.multi_modal"),
        ("qwen2_5_vl", "model.model.visual.", "model.visual."),
    ],
)
def test_a_tower_under_an_older_name_is_applied(family, new, old, tmp_path):
    model = tiny_vlm(family)
    adapter = make_vlm_adapter(model, tmp_path / "new", "tower", "projector")
    renamed = edit_tensors(
        copy(adapter, tmp_path / "old"), lambda t: {k.replace(new, old): t[k] for k in t}
    )
    prompt = encode_with_images(model, None, MESSAGES, PICTURES)
    own, same, base = (
        reference(model, each).logprobs(prompt.token_ids, 1, pixels=prompt.pixels)
        for each in (adapter, renamed, None)
    )
    assert torch.equal(own, same) and not torch.allclose(own, base, atol=1e-2)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_each_way_to_give_an_image_is_the_same_prompt(family):
    own, url = Reference(tiny_vlm(family), None, "generate"), base64.b64encode(png(0)).decode()
    expected = own.encode(Row(messages=user(IMAGE, "Hi"), images=[picture(0)]))
    part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{url}"}}
    for row in (
        Row(messages=user(part, "Hi")),
        Row(messages=user({"type": "image", "base64": url}, "Hi")),
        Row(messages=user("Hi"), images=[png(0)]),
        Row(messages=[{"role": "user", "content": "<image>Hi"}], images=[png(0)]),
        Row(texts=("Hi",), images=[png(0)]),
        Row(texts=("[user] <image>Hi</s>[assistant] ",), images=[png(0)]),
        Row(token_ids=expected.token_ids, images=[png(0)]),
    ):
        prompt = own.encode(row)
        assert prompt.token_ids == expected.token_ids
        torch.testing.assert_close(prompt.pixels.tensors, expected.pixels.tensors)
