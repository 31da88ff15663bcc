"""What a layer asks of attention is honoured or refused, in this transformers or a later one."""

import pytest
from transformers import AttentionInterface
from transformers.models.llama import modeling_llama

from raylora import LLM, ConfigError, LoRARequest
from raylora.model.attention import ATTENTION_NAME
from tests.support.device_cases import GREEDY, prompts_of
from tests.support.parity import assert_exact
from tests.support.tiny import make_adapter, tiny_model


@pytest.mark.parametrize("family", ["llama", "gemma2", "bert"])
@pytest.mark.parametrize("added", [{"alibi_slopes": 1.0}, {"renormalise": False}])
def test_an_argument_that_an_attention_module_adds_is_refused(monkeypatch, family, added):
    ours = AttentionInterface()[ATTENTION_NAME]
    monkeypatch.setitem(
        AttentionInterface._global_mapping,
        ATTENTION_NAME,
        lambda *given, **named: ours(*given, **named, **added),
    )
    with pytest.raises(ConfigError, match=f"attention needs {next(iter(added))!r}"):
        LLM(tiny_model(family), "embed")


@pytest.mark.parametrize("added", [{"position_bias": 1.0}, {"is_causal": False}])
def test_an_argument_that_a_decoder_layer_adds_is_refused(monkeypatch, added):
    forward = modeling_llama.LlamaDecoderLayer.forward
    monkeypatch.setattr(
        modeling_llama.LlamaDecoderLayer,
        "forward",
        lambda *given, **named: forward(*given, **named | added),
    )
    with pytest.raises(ConfigError, match=f"attention needs {next(iter(added))!r}"):
        LLM(tiny_model())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_config_may_say_that_it_is_causal(family):
    model = tiny_model(family, is_causal=True)
    with LLM(model) as llm:
        assert_exact(llm.generate("Hello", GREEDY)[0], model, None)


@pytest.mark.parametrize("backend", ["cpu", "triton"])
def test_layers_cache_keys_of_their_own_shapes(monkeypatch, tmp_path, backend):
    build = modeling_llama.LlamaAttention.__init__

    def fewer_kv_heads_each_layer(self, config, layer_idx):
        config.num_key_value_heads = config.kv_heads_by_layer[layer_idx]
        build(self, config, layer_idx)

    monkeypatch.setattr(modeling_llama.LlamaAttention, "__init__", fewer_kv_heads_each_layer)
    model = tiny_model("llama", kv_heads_by_layer=[4, 1])
    adapter = make_adapter(model, tmp_path)
    with LLM(model, kernel_backend=backend, max_num_seqs=2) as llm:
        outputs = llm.generate(prompts_of([19, 3]), GREEDY, [LoRARequest("a", 1, adapter), None])
        assert bool(llm.stats().graph_replays) == (backend == "triton")
    for output, path in zip(outputs, (adapter, None), strict=True):
        assert_exact(output, model, path)
