"""One step pools the rows of many heads, and each row gets its own head's result."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raylora import LLM, PoolingParams, RequestError
from raylora.model.heads.own_layers import linears
from tests.support.parity import assert_exact
from tests.support.scheduling import named
from tests.support.tiny import adapted, load_base, make_adapter, save_adapter, tiny_model


@pytest.mark.parametrize("family", ["modernbert", "llama"])
def test_adapters_with_heads_of_their_own_share_a_step(family, tmp_path):
    model = tiny_model(family, num_labels=3)
    first, second, wider, third = (
        make_adapter(model, tmp_path / str(seed), seed, "classify", labels)
        for seed, labels in enumerate([3, 3, 5, 3])
    )
    broken = adapted(load_base(model, "classify"), 9, "classify")
    with torch.no_grad():
        for name, weight in broken.named_parameters():
            if "lora_" in name:
                weight.mul_(1e30)
    paths = [first, second, second, None, wider, third, second, first]
    texts = [f"row {'ab' * row}" for row in range(len(paths) + 2)]
    params = [PoolingParams()] * (len(paths) + 1) + [PoolingParams(use_activation=False)]
    requests = named([*paths, save_adapter(broken, tmp_path / "broken"), first])
    with LLM(model, "classify", enable_prefix_caching=False) as llm:
        *outputs, error, raw = llm.encode(texts, params, requests, return_exceptions=True)
        assert llm.stats().steps == 1
    for output, path in zip(outputs, paths, strict=True):
        assert_exact(output, model, path, "classify")
    assert isinstance(error, RequestError) and "NaN or infinite" in str(error)
    assert torch.equal(raw.outputs.data, raw.outputs.logits)


@pytest.mark.parametrize("most_floats", [1, 200, 1 << 24])
def test_each_row_meets_its_own_weights_however_they_are_batched(most_floats, monkeypatch):
    monkeypatch.setattr("raylora.model.heads.own_layers._BATCH_FLOATS", most_floats)
    rows = [2, 1, 30, 3, 1, 4]
    each = [{"weight": torch.randn(3, 8), "bias": torch.randn(3)} for _ in rows]
    x = torch.randn(sum(rows), 8)
    expected = [F.linear(part, **own) for part, own in zip(x.split(rows), each, strict=True)]
    torch.testing.assert_close(linears(x, each, np.array(rows)), torch.cat(expected))
