"""Tiny random checkpoints that take images, with each family's own tokens and files; pictures.

Adapters for them: `make_vlm_adapter(model, folder, "tower", "projector")` puts LoRA on every linear
layer of the parts it is given, of "language", "tower" and "projector". Further arguments go to
`make_adapter`: `use_dora=True`, `task="embed"`, `modules_to_save=[PROJECTORS[family]]` (then leave
"projector" out). Gemma 3's projector has no linear layer, so there "projector" saves the module.
PEFT then needs another part beside it.
`make_adapter(model, folder)` alone targets "all-linear", which reaches the tower too.
"""

import io
import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

from raylora.reference import Row
from tests.support.parity import assert_exact, reference
from tests.support.tiny import VOCAB_SIZE, byte_tokenizer, cached_folder, make_adapter, random_model

_TOWER = {"hidden_size": 32, "intermediate_size": 48}
_SIGLIP = {
    **_TOWER,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
# Up to four tiles and the whole picture, with 4 tokens for each.
_IDEFICS3 = {
    "processor": "Idefics3Processor",
    "image_processor": Idefics3ImageProcessorPil,
    "image_settings": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    "settings": {"image_seq_len": 4},
    "placeholder": "<image>",
    "tokens": [
        "<global-img>",
        *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
        "<fake_token_around_image>",
        "<end_of_utterance>",
    ],
    "ids": {"image_token_id": "<image>"},
    "config": {"scale_factor": 2, "vision_config": _SIGLIP},
}
_QWEN_TOWER = {**_TOWER, "depth": 3, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
_QWEN3_TOWER = {**_QWEN_TOWER, "num_position_embeddings": 25}
# A token for each 8 x 8 pixels, and from 4 to 36 of them.
_QWEN = {
    "processor": "Qwen3VLProcessor",
    "image_processor": Qwen2VLImageProcessorPil,
    "image_settings": {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2304}},
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "ids": {
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
    },
    "config": {"vision_config": _QWEN3_TOWER},
}
_GEMMA3_TOKENS = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
_GEMMA4_TOKENS = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
# `named` are attributes of the tokenizer. With `nested`, the image processor's settings are in
# processor_config.json, as transformers 5 saves them.
_FAMILIES = {
    "idefics3": _IDEFICS3,
    "smolvlm": {
        **_IDEFICS3,
        "processor": "SmolVLMProcessor",
        "image_processor": SmolVLMImageProcessorPil,
        "nested": True,
    },
    "qwen2_5_vl": {
        **_QWEN,
        "processor": "Qwen2_5_VLProcessor",
        "config": {
            "vision_config": {**_QWEN_TOWER, "window_size": 16, "fullatt_block_indexes": [1]}
        },
    },
    "qwen3_vl": {
        **_QWEN,
        "config": {"vision_config": {**_QWEN3_TOWER, "deepstack_visual_indexes": [0, 1]}},
    },
    "qwen3_5": _QWEN,
    "qwen3_5_moe": {**_QWEN, "nested": True},
    "gemma3": {
        "processor": "Gemma3Processor",
        "image_processor": Gemma3ImageProcessorPil,
        "image_settings": {"size": {"height": 64, "width": 64}},
        "settings": {"image_seq_length": 16},
        "placeholder": "<start_of_image>",
        "named": _GEMMA3_TOKENS,
        "ids": {f"{name}_index": token for name, token in _GEMMA3_TOKENS.items()},
        "config": {"mm_tokens_per_image": 16, "vision_config": {**_SIGLIP, "image_size": 64}},
    },
    "gemma4": {
        "processor": "Gemma4Processor",
        "image_processor": Gemma4ImageProcessorPil,
        # Its image processor takes no budget below 70 tokens.
        "image_settings": {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
        "settings": {"image_seq_length": 70},
        "nested": True,
        "placeholder": "<|image|>",
        "named": _GEMMA4_TOKENS,
        "ids": {
            **{f"{name}_id": token for name, token in _GEMMA4_TOKENS.items() if "eoa" not in name},
            "eoa_token_index": "<audio|>",
            "video_token_id": "<|video|>",
        },
        "config": {
            "vision_config": {
                **_TOWER,
                "num_hidden_layers": 2,
                "num_attention_heads": 2,
                "num_key_value_heads": 2,
                "head_dim": 16,
                "patch_size": 4,
                "pooling_kernel_size": 2,
                "position_embedding_size": 160,
                "use_clipped_linears": True,
                "standardize": True,
            }
        },
    },
}
VLMS = tuple(_FAMILIES)
PROJECTORS = dict.fromkeys(VLMS, "merger") | {
    "idefics3": "connector",
    "smolvlm": "connector",
    "gemma3": "multi_modal_projector",
    "gemma4": "embed_vision",
}
_TARGETS = {
    "language": r"(language|text)_model\.layers.*\.(q|k|v|o|gate|up|down)_proj",
    "tower": r"(vision_model|vision_tower)\.encoder.*\.(self_attn\.\w+_proj|fc\d)"
    r"|visual\.blocks.*\.(qkv|proj|\w+_proj|linear_fc\d)",
    "projector": r"connector.*\.proj|merger.*\.(mlp\.[02]|linear_fc\d)|embedding_projection",
}
# Its tower's `q_proj` and the like are wrappers, which PEFT cannot adapt.
_GEMMA4_TOWER = r"vision_tower.*\.(linear|input_proj)"
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m['role'] }}] "
    "{% if m['content'] is string %}{{ m['content'] }}{% else %}{% for part in m['content'] %}"
    "{% if part['type'] == 'image' %}PLACEHOLDER{% else %}{{ part['text'] }}{% endif %}"
    "{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def tiny_vlm(family="idefics3", num_labels=None, **overrides) -> str:
    """A model folder, shared by every test process: copy it before changing it.

    `overrides` go to the text model's config, but for `vision_config`, which updates the tower's.
    """
    recipe = [num_labels, overrides, Path(__file__).read_text()]
    return cached_folder(family, recipe, lambda to: _write(to, family, num_labels, overrides))


def make_vlm_adapter(model, folder, *parts, **options) -> str:
    family = json.loads(Path(model, "config.json").read_text())["model_type"]
    targets = _TARGETS | ({"tower": _GEMMA4_TOWER} if family == "gemma4" else {})
    if family == "gemma3" and "projector" in parts:
        options.setdefault("modules_to_save", [PROJECTORS[family]])
    pattern = "|".join(targets[part] for part in parts)
    options |= {"target_modules": f".*({pattern})", "exclude_modules": None}
    return make_adapter(model, folder, **options)


def encode_with_images(model, adapter, messages, images, task="generate", mm_processor_kwargs=None):
    """The reference's prompt: its `token_ids`, and the `pixels` that its methods take."""
    row = Row(messages=messages, images=images, mm_processor_kwargs=mm_processor_kwargs or {})
    return reference(model, adapter, task).encode(row)


def assert_exact_with_images(
    output, model, adapter, messages, images, task="generate", mm_processor_kwargs=None
):
    """As `assert_exact`, and the prompt is the processor's. `messages` has bare image parts."""
    prompt = encode_with_images(model, adapter, messages, images, task, mm_processor_kwargs)
    assert list(output.prompt_token_ids) == prompt.token_ids
    assert_exact(output, model, adapter, task, pixels=prompt.pixels)


def picture(seed, size=(48, 32)) -> Image.Image:
    """Patches of colour with grain, so that no two seeds and no two regions look alike."""
    random = np.random.default_rng(seed)
    patches = Image.fromarray(random.integers(0, 216, (3, 4, 3), dtype=np.uint8))
    grain = random.integers(0, 40, (size[1], size[0], 3), dtype=np.uint8)
    return Image.fromarray(np.asarray(patches.resize(size, Image.Resampling.NEAREST)) + grain)


def png(seed, size=(48, 32)) -> bytes:
    file = io.BytesIO()
    picture(seed, size).save(file, "PNG")
    return file.getvalue()


def _write(folder, family, num_labels, overrides):
    spec = _FAMILIES[family]
    tokenizer = byte_tokenizer(
        family,
        chat_template=_TEMPLATE.replace("PLACEHOLDER", spec["placeholder"]),
        extra_special_tokens=spec.get("named", {}),
    )
    tokenizer.add_tokens([*spec.get("tokens", ()), *spec["ids"].values()], special_tokens=True)
    tokenizer.save_pretrained(folder)

    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in spec["ids"].items()}
    assert min(ids.values()) >= VOCAB_SIZE
    text = {"vocab_size": len(tokenizer), **overrides}
    if family == "gemma4":
        text.setdefault("vocab_size_per_layer_input", len(tokenizer))
    tower = spec["config"]["vision_config"] | text.pop("vision_config", {})
    model = random_model(
        family, num_labels, text, {**spec["config"], **ids, "vision_config": tower}
    )
    _set_buffers(model)
    model.save_pretrained(folder)

    named = {"processor_class": spec["processor"]}
    pixels = spec["image_processor"](**spec["image_settings"])
    settings = spec.get("settings", {})
    pixels = json.loads(pixels.to_json_string())
    if spec.get("nested"):
        settings = {**settings, "image_processor": pixels}
    else:
        (folder / "preprocessor_config.json").write_text(json.dumps(pixels | named, indent=2))
    if settings:
        (folder / "processor_config.json").write_text(json.dumps(settings | named, indent=2))


@torch.no_grad()
def _set_buffers(model):
    """Gemma 4's tower keeps bounds and statistics in buffers, which start out neutral."""
    for name, buffer in model.named_buffers():
        if name.endswith(("input_min", "output_min")):
            buffer.fill_(-1.5)
        elif name.endswith(("input_max", "output_max")):
            buffer.fill_(1.25)
        elif name.endswith(("std_bias", "std_scale")):
            buffer.copy_(torch.linspace(0.5, 1.5, len(buffer)))
