"""The multimodal models that wrap a family's text model, and how each takes images."""

from dataclasses import replace

from raylora.model.families.entry import Vision, Wrapper

_SIGLIP = ("vision_tower", "multi_modal_projector")
_GEMMA3 = Vision(
    _SIGLIP,
    "gemma3.processing_gemma3:Gemma3Processor",
    "gemma3.image_processing_pil_gemma3:Gemma3ImageProcessorPil",
    both_ways=lambda _: "all",
)
_GEMMA4 = Vision(
    ("vision_tower", "embed_vision"),
    "gemma4.processing_gemma4:Gemma4Processor",
    "gemma4.image_processing_pil_gemma4:Gemma4ImageProcessorPil",
    both_ways=lambda text: "sliding" if text.use_bidirectional_attention == "vision" else None,
)
_IDEFICS3 = Vision(
    ("vision_model", "connector"),
    "idefics3.processing_idefics3:Idefics3Processor",
    "idefics3.image_processing_pil_idefics3:Idefics3ImageProcessorPil",
)
# Its own processor writes the same for an image, and needs another package for video.
_SMOLVLM = replace(
    _IDEFICS3, image_processor="smolvlm.image_processing_pil_smolvlm:SmolVLMImageProcessorPil"
)
_QWEN3 = Vision(
    ("visual",),
    "qwen3_vl.processing_qwen3_vl:Qwen3VLProcessor",
    "qwen2_vl.image_processing_pil_qwen2_vl:Qwen2VLImageProcessorPil",
    placeholder="<|vision_start|>{}<|vision_end|>",
    mrope=True,
)
_QWEN2_5 = replace(_QWEN3, processor="qwen2_5_vl.processing_qwen2_5_vl:Qwen2_5_VLProcessor")

WRAPPERS = {
    "gemma3": Wrapper(_SIGLIP, vision=_GEMMA3),
    "gemma4": Wrapper(
        (*_GEMMA4.modules, "audio_tower", "embed_audio"),
        vision=_GEMMA4,
        padded_tokens=("image_token_id", "video_token_id", "audio_token_id"),
    ),
    "mistral3": Wrapper(_SIGLIP),
    "idefics3": Wrapper(_IDEFICS3.modules, "text_model", _IDEFICS3),
    "smolvlm": Wrapper(_SMOLVLM.modules, "text_model", _SMOLVLM),
    "qwen2_5_vl": Wrapper(("visual",), vision=_QWEN2_5),
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), Wrapper(("visual",), vision=_QWEN3)),
}
