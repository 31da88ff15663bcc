"""Copies of the tiny models, quantized by each format's own library."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
import transformers
from safetensors.torch import load_file, save_file


def edited(model, folder, change=None, **config):
    """A copy with `change` applied to its dict of tensors, and with these fields in its config."""
    shutil.copytree(model, folder)
    weights, fields = Path(folder, "model.safetensors"), Path(folder, "config.json")
    if change:
        tensors = {name: tensor.clone() for name, tensor in load_file(weights).items()}
        change(tensors)
        save_file({n: t.contiguous() for n, t in tensors.items()}, weights, {"format": "pt"})
    fields.write_text(json.dumps(json.loads(fields.read_text()) | config))
    return str(folder)


def in_bfloat16(model, folder):
    def narrow(tensors):
        tensors.update({name: tensor.bfloat16() for name, tensor in tensors.items()})

    return edited(model, folder, narrow, dtype="bfloat16")


def bitsandbytes(model, folder, max_shard_size="1GB", **settings):
    """By default, with QLoRA's settings."""
    qlora = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    config = transformers.BitsAndBytesConfig(
        **settings if "load_in_8bit" in settings else qlora | settings
    )
    stock = getattr(transformers, transformers.AutoConfig.from_pretrained(model).architectures[0])
    loaded = stock.from_pretrained(model, quantization_config=config, device_map="cpu")
    shutil.copytree(model, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    loaded.save_pretrained(folder, max_shard_size=max_shard_size)
    return str(folder)


def fp8(model, folder, block=(4, 8)):
    """Without `block`, a scale for each matrix and one for its input, as in Ministral 3."""
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    scheme = "dynamic" if block else "static"
    config = transformers.FineGrainedFP8Config(scheme, weight_block_size=block)

    def quantize(tensors):
        operation = Fp8Quantize(SimpleNamespace(quantization_config=config))
        for name in _projections(tensors):
            tensors.update(operation.convert({name: tensors[name]}))
            assert f"{name}_scale_inv" in tensors, "the blocks do not divide it"
            if not block:
                tensors[f"{name}_scale_inv"] = tensors[f"{name}_scale_inv"].bfloat16().squeeze()
                tensors[name.replace(".weight", ".activation_scale")] = torch.tensor(0.01)

    return edited(model, folder, quantize, quantization_config=config.to_dict())


def compressed(model, folder, stored_as, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    settings = {
        "quant_method": "compressed-tensors",
        "format": stored_as,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }

    def quantize(tensors):
        for name in _projections(tensors):
            parts = _compress(tensors.pop(name), stored_as, group)
            tensors.update({name.removesuffix("weight") + part: t for part, t in parts.items()})

    return edited(model, folder, quantize, quantization_config=settings)


def mxfp4(model, folder):
    """By compressed-tensors, whose bytes are the same: transformers' quantizer needs a GPU."""
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32}
    group = {"targets": ["Linear"], "weights": weights | {"scale_dtype": torch.uint8}}

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            rows = tensors.pop(name).transpose(1, 2)
            parts = _compress(rows.flatten(0, 1), "mxfp4-pack-quantized", group)
            tensors[f"{name}_blocks"] = parts["weight_packed"].view(*rows.shape[:2], -1, 16)
            tensors[f"{name}_scales"] = parts["weight_scale"].view(*rows.shape[:2], -1)

    return edited(model, folder, quantize, quantization_config={"quant_method": "mxfp4"})


def _projections(tensors):
    return [name for name in tensors if name.endswith("_proj.weight")]


def _compress(weight, stored_as, group):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = QuantizationScheme.model_validate(group)
    args, (rows, columns) = scheme.weights, weight.shape
    height, width = args.block_structure or (1, args.group_size or columns)
    blocks = weight.reshape(rows // height, height, columns // width, width)
    low, high = blocks.amin((1, 3)), blocks.amax((1, 3))
    if args.strategy == "tensor":
        low, high = low.min(), high.max()
    scale, zero_point = calculate_qparams(low, high, args)
    tensors = {"weight": weight, "weight_scale": scale, "weight_zero_point": zero_point}
    return BaseCompressor.get_value_from_registry(stored_as).compress(tensors, scheme)
