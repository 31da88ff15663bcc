"""An adapter that cannot be applied exactly fails its own rows, with the cause."""

import io
import json
import re
import zipfile

import pytest
import torch

from raylora import LLM, AdapterError, SamplingParams
from tests.support.adapter_files import (
    CONFIG,
    WEIGHTS,
    copy,
    drop_tensors,
    edit_config,
    edit_tensors,
    rename_keys,
    request,
    to_bin,
    train,
)
from tests.support.parity import assert_exact
from tests.support.tiny import VOCAB_SIZE, make_adapter, tiny_model

MODEL = tiny_model("qwen2")
GREEDY = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=5)
ROOT = "base_model.model."
Q = f"{ROOT}model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"
BIN = "adapter_model.bin"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 9000\n"


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL) as engine:
        yield engine


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return make_adapter(MODEL, tmp_path_factory.mktemp("good"), target_modules=["q_proj", "v_proj"])


def config(**options):
    return lambda folder: edit_config(folder, **options)


def put(tensors):
    return lambda folder: edit_tensors(folder, lambda old: old | tensors)


def write(name, content):
    """`content` is bytes, or a function of the file's bytes."""

    def damage(folder):
        if name == BIN:
            to_bin(folder)
        path = folder / name
        path.write_bytes(content(path.read_bytes()) if callable(content) else content)

    return damage


def pickled(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def compressed(_):
    source, buffer = zipfile.ZipFile(io.BytesIO(pickled({A: torch.zeros(1 << 18)}))), io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name))
    return buffer.getvalue()


def header(entries):
    text = json.dumps(entries).encode()
    return write(WEIGHTS, len(text).to_bytes(8, "little") + text + bytes(8))


def pair(module):
    return put(
        {f"{module}.lora_A.weight": torch.ones(8, 64), f"{module}.lora_B.weight": torch.ones(64, 8)}
    )


def as_mlx(folder):
    (folder / WEIGHTS).rename(folder / "adapters.safetensors")
    (folder / CONFIG).write_text(json.dumps({"num_layers": 2, "lora_parameters": {"rank": 8}}))


def both_tables(embedding, head):
    return put({f"{ROOT}model.embed_tokens.weight": embedding, f"{ROOT}lm_head.weight": head})


ONES = torch.ones(VOCAB_SIZE, 64)
FAULTS = {
    # Tensors.
    "layer 999": (pair(Q.replace(".0.", ".999.")), r"leftover.*layers\.999\..*lora_A.*lora_B"),
    "no such module": (lambda f: rename_keys(f, "self_attn", "attn2"), r"leftover.*attn2\.q_proj"),
    "another tower": (pair(Q.replace("model.layers", "vision.layers")), "leftover.*vision"),
    "two models": (pair(Q.replace("model.layers", "model.language_model.layers")), "one parameter"),
    "experts": (pair(f"{ROOT}model.layers.0.mlp.experts.3.up_proj"), "leftover.*experts.3.up_proj"),
    "a classifier's head": (put({f"{ROOT}score.weight": ONES[:2]}), "score.weight.*run classify"),
    "not a target": (pair(Q.replace("q_proj", "o_proj")), "does not target.*o_proj.lora_A"),
    "unknown part": (put({f"{Q}.lora_E": torch.ones(8)}), "leftover.*lora_E"),
    "bias where none is": (put({f"{ROOT}lm_head.bias": ONES[:, 0]}), "leftover.*lm_head.bias"),
    "stray magnitude": (put({f"{Q}.lora_magnitude_vector": ONES[0]}), "leftover.*magnitude"),
    "DoRA unset": (put({f"{Q}.lora_magnitude_vector": ONES[0]}), '"use_dora": true'),
    "lora_bias unset": (put({f"{Q}.lora_B.bias": ONES[0]}), '"lora_bias": true'),
    "token rows unset": (
        put({f"{ROOT}model.embed_tokens.token_adapter.trainable_tokens_delta": ONES[:1]}),
        "no trainable_token_indices",
    ),
    "stray training state": (put({f"{Q}.lora_velora_embed": ONES[0]}), "leftover.*velora"),
    "half a pair": (lambda f: drop_tensors(f, B), r"q_proj\.lora_B\.weight is missing"),
    "a missing layer": (lambda f: drop_tensors(f, "layers.1."), r"missing.*layers\.1\."),
    "no magnitudes": (config(use_dora=True), "lora_magnitude_vector is missing"),
    "no LoRA bias": (config(lora_bias=True), r"lora_B\.bias is missing"),
    "no saved module": (config(modules_to_save=["lm_head"]), r"missing: lm_head\.weight"),
    "no head pair": (config(target_modules=["q_proj", "v_proj", "lm_head"]), "missing.*lm_head"),
    "no trained rows": (config(trainable_token_indices=[5]), "trainable_tokens_delta is missing"),
    "another width": (put({A: torch.ones(8, 48)}), r"shape \[8, 48\] where \[8, 64\]"),
    "another rank": (config(r=16), "rank 8, but its config gives rank 16"),
    "a flat shard": (put({A: torch.ones(512)}), "not a matrix.*gather"),
    "an empty shard": (put({A: torch.ones(0)}), "no values.*gather"),
    "NaN": (put({B: torch.full((64, 8), torch.nan)}), "NaN.*lora_B"),
    "infinity": (put({A: torch.full((8, 64), -torch.inf)}), "infinite.*lora_A"),
    "integers": (put({A: torch.ones(8, 64, dtype=torch.int8)}), "stored as torch.int8"),
    "untied copies": (both_tables(ONES, ONES * 2), "one parameter.*untied base"),
    "two vocabularies": (
        lambda f: edit_config(both_tables(ONES, ONES[:250])(f), modules_to_save=["lm_head"]),
        r"lm_head\.weight has shape \[250, 64\]",
    ),
    "a short head": (
        lambda f: edit_config(
            put({f"{ROOT}lm_head.weight": ONES[:250]})(f), modules_to_save=["lm_head"]
        ),
        "250 tokens and the base 260",
    ),
    "LoRA for another vocabulary": (
        lambda f: edit_config(
            pair(f"{ROOT}lm_head")(f), target_modules=["q_proj", "v_proj", "lm_head"]
        ),
        r"lm_head\.lora_B\.weight has shape \[64, 8\] where \[260, 8\]",
    ),
    # Files.
    "empty weights": (write(WEIGHTS, b""), "is empty"),
    "no tensors": (lambda f: edit_tensors(f, lambda _: {}), "holds no tensors"),
    "LFS pointer": (write(WEIGHTS, LFS), "Git LFS pointer.*git lfs pull"),
    "cut in the data": (write(WEIGHTS, lambda data: data[:-100]), "cut short"),
    "cut in the header": (write(WEIGHTS, lambda data: data[:60]), "cut short"),
    "trailing bytes": (write(WEIGHTS, lambda data: data + b"xx"), "damaged"),
    "a web page": (write(WEIGHTS, b"<!DOCTYPE html><title>404</title>"), "not a safetensors file"),
    "a bad header": (header({A: {"shape": "wide"}}), "damaged .*invalid JSON in header"),
    "a lying header": (
        header({A: {"dtype": "F32", "shape": [1 << 30, 64], "data_offsets": [0, 8]}}),
        "damaged .*invalid shape",
    ),
    "cut .bin": (write(BIN, lambda data: data[:-100]), "cut short"),
    "a list in .bin": (write(BIN, pickled([torch.ones(2)])), "not a map from names to tensors"),
    "a huge view in .bin": (write(BIN, pickled({A: ONES[0, :1].clone().expand(1 << 40)})), "dense"),
    "compressed .bin": (write(BIN, compressed), "save the adapter again"),
    "no weights": (lambda f: (f / WEIGHTS).unlink(), "adapter_model"),
    "MLX": (as_mlx, "MLX"),
    # Configs.
    "cut config": (write(CONFIG, lambda data: data[:50]), "not valid JSON"),
    "deep config": (write(CONFIG, b"[" * 100_000), "not valid JSON"),
    "a list as config": (write(CONFIG, b"[]"), "JSON object"),
    "huge config": (config(notes="x" * (5 << 20)), "limit"),
    "text rank": (config(r="8"), "r must be a whole number"),
    "text switch": (config(use_rslora="false"), "use_rslora must be true or false"),
    "null alpha": (config(lora_alpha=None), "lora_alpha is null"),
    "zero alpha": (config(lora_alpha=0), "set lora_alpha .* to the value trained with"),
    "zero alphas": (config(alpha_pattern={"q_proj": 0, "v_proj": 0}), "alpha_pattern is 0"),
    "NaN alpha": (config(lora_alpha=float("nan")), "lora_alpha must be a finite number"),
    "a repeated token": (config(trainable_token_indices=[5, 5]), "distinct token ids"),
    "a bad pattern": (config(alpha_pattern={"q_(": 1}), "not a valid regular expression"),
    "a long pattern": (config(target_modules="q|" * 3000), "longer than 4096"),
    "nested repeats": (config(target_modules="((a{999}){999}){999}"), "repeats more than"),
    "a slow pattern": (config(target_modules=r"(.|.|.)*\d\d"), "took over 1 s"),
    # Methods and options.
    "two-sided attention": (write("config.json", b'{"is_causal": false}'), "is_causal=False"),
    "IA3": (config(peft_type="IA3"), "method is 'IA3'"),
    "AdaLoRA": (config(peft_type="ADALORA"), "only LoRA"),
    **{
        init: (config(init_lora_weights=init), "path_initial_model_for_weight_conversion")
        for init in ("pissa", "pissa_niter_4", "OLoRA", "corda", "astra", "lora_ga")
    },
    "loftq": (config(init_lora_weights="loftq"), "quantized"),
    "a future init": (config(init_lora_weights="svd2"), "'svd2' is unknown"),
    **{
        name: (config(**{name: value}), f"{name} .* is not implemented")
        for name, value in {
            "layer_replication": [[0, 2], [1, 2]],
            "use_bdlora": {"nblocks": 2},
            "arrow_config": {"top_k": 2},
            "kasa_config": {},
            "use_qalora": True,
            "megatron_config": {"tensor_model_parallel_size": 2},
        }.items()
    },
    "a future option": (config(use_hyperlora=True), "unknown option, use_hyperlora"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_fails_only_its_own_row(fault, llm, good, tmp_path):
    damage, cause = FAULTS[fault]
    folder = copy(good, tmp_path / "adapter")
    damage(folder)
    requests = [request(good), request(folder), None]
    before, error, after = llm.generate(["Hello"] * 3, GREEDY, requests, return_exceptions=True)
    assert isinstance(error, AdapterError), "the adapter was accepted"
    assert re.search(cause, str(error))
    assert str(folder) in str(error)
    assert_exact(before, MODEL, good)
    assert_exact(after, MODEL, None)


def test_a_name_that_resolves_to_nothing(llm, tmp_path):
    with pytest.raises(AdapterError, match="nowhere"):
        llm.generate("Hello", GREEDY, request(tmp_path / "nowhere"))


def test_a_refused_adapter_is_read_once(llm, good, tmp_path):
    folder = edit_config(copy(good, tmp_path / "adapter"), r=3)
    reads = llm.stats().adapter_reads
    for _ in range(3):
        errors = llm.generate(["Hello"] * 5, GREEDY, request(folder), return_exceptions=True)
        assert all(isinstance(error, AdapterError) for error in errors)
    assert llm.stats().adapter_reads <= reads + 1


def test_code_in_a_pickle_is_not_run(llm, good, tmp_path):
    marker = tmp_path / "ran"

    class Payload:
        def __reduce__(self):
            return open, (str(marker), "w")

    folder = copy(good, tmp_path / "adapter")
    write(BIN, pickled({A: Payload()}))(folder)
    with pytest.raises(AdapterError, match="never run"):
        llm.generate("Hello", GREEDY, request(folder))
    assert not marker.exists()


def test_some_trained_biases_missing(llm, tmp_path):
    folder = make_adapter(MODEL, tmp_path, bias="all")
    drop_tensors(folder, "1.self_attn.k_proj.base_layer.bias")
    with pytest.raises(AdapterError, match=r"missing: layers\.1\.self_attn\.k_proj\.bias"):
        llm.generate("Hello", GREEDY, request(folder))


def test_added_tokens_whose_head_rows_were_not_saved(tmp_path):
    untied = tiny_model("llama")
    train(untied, tmp_path, vocab=VOCAB_SIZE + 2, target_modules=["embed_tokens"])
    with (
        LLM(untied) as engine,
        pytest.raises(AdapterError, match="new rows of lm_head are missing"),
    ):
        engine.generate("Hello", GREEDY, request(tmp_path))


def test_limits_of_this_engine(good, tmp_path):
    huge = edit_config(copy(good, tmp_path / "huge"), lora_alpha=1e9)
    with LLM(MODEL, max_lora_rank=8, dtype="float16") as engine:
        with pytest.raises(AdapterError, match="not finite in float16"):
            engine.generate("Hello", GREEDY, request(huge))
        with pytest.raises(AdapterError, match="rank, 9, is above max_lora_rank=8"):
            engine.generate("Hello", GREEDY, request(make_adapter(MODEL, tmp_path / "wide", r=9)))


def test_lm_head_tensors_are_not_dropped_by_embed(tmp_path):
    folder = make_adapter(MODEL, tmp_path, target_modules=["q_proj", "lm_head"])
    with LLM(MODEL, "embed") as engine, pytest.raises(AdapterError, match=r"lm_head\.lora_A"):
        engine.encode("Hello", None, request(folder))


@pytest.mark.parametrize(
    ("family", "task", "options", "cause"),
    [
        ("bert", "classify", {"task": "embed"}, r"head's classifier\.weight.*never.*random"),
        ("llama", "score", {"task": "embed"}, r"head's score\.weight"),
        # PEFT, unasked, saves only the last of ModernBERT's three head layers.
        ("modernbert", "classify", {"task": "classify", "modules_to_save": None}, r"head\.dense"),
        ("bert", "score", {"task": "classify", "num_labels": 3}, "one output, not 3"),
    ],
)
def test_a_head_is_never_made_up(family, task, options, cause, tmp_path):
    model = tiny_model(family)
    folder = make_adapter(model, tmp_path, **options)
    with LLM(model, task) as engine, pytest.raises(AdapterError, match=cause):
        engine.encode("Hello", None, request(folder))
