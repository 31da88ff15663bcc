"""Checkpoints of another type than the engine's, and adapters that read the base's weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from raylora.adapters.build import load_adapter
from raylora.adapters.sources import AdapterSources
from raylora.kernels.cpu.backend import CPUKernels
from raylora.kernels.operands import BASE_SLOT
from raylora.kernels.reference import ReferenceKernels
from raylora.model.description import describe
from raylora.model.heads.lm import LMHead
from raylora.model.loading import load_checkpoint
from raylora.model.packed import PackedModel
from raylora.model.step import Spans
from raylora.tasks import TASKS
from tests.support.tiny import DECODERS, FAMILIES, load_base, make_adapter, tiny_model


def stored(model, folder, convert, says):
    """A copy with each tensor converted, whose config names the type `says`."""
    shutil.copytree(model, folder)
    weights, config = folder / "model.safetensors", folder / "config.json"
    tensors = {name: convert(name, tensor) for name, tensor in load_file(weights).items()}
    weights.unlink()
    save_file(tensors, weights, metadata={"format": "pt"})
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": says}))
    return str(folder)


def computed(folder, kernels, task="generate"):
    model = PackedModel(describe(folder, TASKS[task]), kernels)
    model.allocate(1, 0, int(task == "generate"), 16)
    with torch.inference_mode():
        spans = Spans.alike([BASE_SLOT], list(range(5, 15)), 0, paged=task == "generate")
        hidden = model.forward(spans)
        if task == "generate":
            return [hidden, LMHead(model).logits(hidden[-1:], model.runs(spans.slots))]
    return [hidden, *(t for head in model.layers.head_tensors.values() for t in head.values())]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_converting_layer_by_layer_equals_converting_the_file(family, tmp_path):
    task, labels = ("generate", None) if family in DECODERS else ("classify", 3)
    # Gemma scales its embeddings by the root of this, which no 16-bit type holds.
    model = tiny_model(family, labels, **({"hidden_size": 48} if "gemma" in family else {}))
    narrow = stored(model, tmp_path / "narrow", lambda _, t: t.bfloat16(), "bfloat16")
    widened = stored(narrow, tmp_path / "widened", lambda _, t: t.float(), "float32")
    for kernels, other, own in (
        (CPUKernels(), narrow, widened),
        (ReferenceKernels("cpu", torch.bfloat16), model, narrow),
    ):
        assert_same(computed(other, kernels, task), computed(own, kernels, task))


@pytest.mark.parametrize("shard_size", ["1GB", "50KB"])
def test_no_weight_is_copied_before_its_layer_is_replaced(tmp_path, shard_size):
    load_base(tiny_model()).bfloat16().save_pretrained(tmp_path, max_shard_size=shard_size)
    model, _ = load_checkpoint(describe(str(tmp_path), TASKS["generate"]), torch.float32)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}
    if (maps := Path("/proc/self/maps")).exists():
        lines = [line.split()[0] for line in maps.read_text().splitlines() if str(tmp_path) in line]
        files = [range(*(int(edge, 16) for edge in line.split("-"))) for line in lines]
        assert all(any(p.data_ptr() in file for file in files) for p in model.parameters())


@pytest.mark.parametrize("narrowed", ["no tensor", "proj"])
def test_weights_are_never_rounded_to_the_type_that_the_config_names(tmp_path, narrowed):
    def convert(name, tensor):
        return tensor.bfloat16() if narrowed in name else tensor

    mislabelled = stored(tiny_model(), tmp_path / "mislabelled", convert, "bfloat16")
    plain = stored(mislabelled, tmp_path / "plain", lambda _, t: t.float(), "float32")
    assert_same(computed(mislabelled, CPUKernels()), computed(plain, CPUKernels()))


def test_a_dora_load_leaves_the_bases_weights_where_they_lie(tmp_path):
    copied = []

    class OnCard(torch.Tensor):
        def cpu(self):
            copied.append(self.numel())
            return self.as_subclass(torch.Tensor)

    kernels = ReferenceKernels("cpu", torch.float32)
    model = PackedModel(describe(tiny_model(), TASKS["generate"]), kernels)
    for layer in model.layers.owners.values():
        if packed := getattr(layer, "packed", None):
            layer.packed = packed._replace(weight=packed.weight.as_subclass(OnCard))
    files = AdapterSources(None, None).read(make_adapter(tiny_model(), tmp_path, use_dora=True))
    load_adapter(files, model.layout, model.base_tensor, torch.float32, None)
    # Only each output feature's norm.
    linears = [name for name in model.layout.slices if name != "lm_head"]
    assert sum(copied) == sum(model.layout.modules[name].shape[0] for name in linears)
