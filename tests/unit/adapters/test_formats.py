"""The ways that one adapter gets written down all give one result, and adapters never cross."""

import json
import logging
import shutil

import pytest
import torch
import transformers

from raylora import LLM, SamplingParams
from raylora.adapters.build import load_adapter
from raylora.adapters.sources import AdapterSources
from raylora.kernels.operands import Column
from raylora.model.description import describe
from raylora.tasks import TASKS
from tests.support.adapter_files import (
    CONFIG,
    WEIGHTS,
    copy,
    edit_config,
    edit_tensors,
    rename_keys,
    request,
    to_bin,
    train,
    zero_b,
)
from tests.support.parity import assert_exact
from tests.support.tiny import (
    VOCAB_SIZE,
    adapted,
    load_base,
    make_adapter,
    save_adapter,
    tiny_model,
)

MODEL = tiny_model("qwen2")
PROMPT = "Who are you?"
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=5)
ROOT = "base_model.model.model."


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL) as engine:
        yield engine


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Its targets and its pattern are full names, which renamed keys no longer spell."""
    patterns = {"alpha_pattern": {"model.layers.1.self_attn.v_proj": 50}}
    return make_adapter(MODEL, tmp_path_factory.mktemp("original"), **patterns)


def generate(llm, folder, prompt=PROMPT):
    return llm.generate(prompt, GREEDY, request(folder))[0]


def with_bom(folder):
    (folder / CONFIG).write_bytes(b"\xef\xbb\xbf" + (folder / CONFIG).read_bytes())


def sparse(folder):
    config = json.loads((folder / CONFIG).read_text())
    edit_config(folder, drop=set(config) - {"lora_alpha", "alpha_pattern"})


def with_nulls(folder):
    names = ("task_type", "bias", "use_rslora", "use_dora", "rank_pattern", "init_lora_weights")
    edit_config(folder, **dict.fromkeys(names), lora_alpha=16.0)


def unaligned(folder):
    data = (folder / WEIGHTS).read_bytes()
    size = int.from_bytes(data[:8], "little")
    header = (size + 1).to_bytes(8, "little") + data[8 : 8 + size] + b" "
    (folder / WEIGHTS).write_bytes(header + data[8 + size :])


SPELLINGS = {
    "one model. fewer": lambda f: rename_keys(f, ROOT, "base_model.model."),
    "no PEFT prefix": lambda f: rename_keys(f, ROOT, "model."),
    "language_model.": lambda f: rename_keys(f, ROOT, f"{ROOT}language_model."),
    "language_model.model.": lambda f: rename_keys(
        f, ROOT, "base_model.model.language_model.model."
    ),
    "compiled": lambda f: rename_keys(f, ROOT, f"_orig_mod.{ROOT}"),
    "checkpointed": lambda f: rename_keys(f, ".mlp.", "._checkpoint_wrapped_module.mlp."),
    "adapter name": lambda f: rename_keys(f, ".weight", ".default.weight"),
    ".bin": to_bin,
    "unaligned data": unaligned,
    "byte-order mark": with_bom,
    "sparse config": sparse,
    "null fields": with_nulls,
    "old config": lambda f: edit_config(f, merge_weights=False, enable_lora=None),
    "Unsloth Studio's notes": lambda f: edit_config(f, unsloth_training_method="lora"),
    "a tagger's task_type, and no head": lambda f: edit_config(f, task_type="TOKEN_CLS"),
    "the base's config.json": lambda f: shutil.copy(f"{MODEL}/config.json", f),
    "wrong task_type": lambda f: edit_config(f, task_type="SEQ_2_SEQ_LM"),
    "all-linear left in the config": lambda f: edit_config(f, target_modules="all-linear"),
    "unknown options, off": lambda f: edit_config(f, use_next=False, next_config=None),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_mean_the_same(spelling, llm, original, tmp_path):
    folder = copy(original, tmp_path / "adapter")
    SPELLINGS[spelling](folder)
    output = generate(llm, folder)
    assert_exact(output, MODEL, original)
    if spelling != "unaligned data":
        assert_exact(output, MODEL, folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_files(dtype, llm, original, tmp_path):
    def narrow(tensors):  # One tensor stays wide, as a file may mix types.
        return {k: t if "0.mlp.up_proj.lora_A" in k else t.to(dtype) for k, t in tensors.items()}

    folder = edit_config(edit_tensors(copy(original, tmp_path / "a"), narrow), lora_alpha=13)
    assert_exact(generate(llm, folder), MODEL, folder)


def test_raw_state_dict_with_saved_modules(llm, tmp_path):
    options = {"modules_to_save": ["norm"], "use_dora": True}
    trained = train(MODEL, tmp_path / "saved", **options)
    raw = {k: t for k, t in trained.state_dict().items() if "lora_" in k or "model.norm." in k}
    folder = edit_tensors(copy(tmp_path / "saved", tmp_path / "raw"), lambda _: raw)
    assert_exact(generate(llm, folder), MODEL, tmp_path / "saved")


@pytest.mark.filterwarnings("ignore:PiSSA changes the base")
def test_converted_pissa_is_plain_lora(llm, tmp_path):
    import peft

    config = peft.LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights="pissa")
    model = peft.get_peft_model(load_base(MODEL), config)
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(tmp_path / "initial")
    model.peft_config["default"].init_lora_weights = "pissa"
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.5 if parameter.requires_grad else 1)
    conversion = {"path_initial_model_for_weight_conversion": str(tmp_path / "initial")}
    model.save_pretrained(tmp_path / "converted", **conversion)
    assert_exact(generate(llm, tmp_path / "converted"), MODEL, tmp_path / "converted")


def test_embedding_adapters_from_any_wrapper(tmp_path):
    model = tiny_model("bert")
    plain = make_adapter(model, tmp_path / "plain", task="embed", target_modules=["query", "dense"])
    folders = [
        rename_keys(
            copy(plain, tmp_path / prefix), "base_model.model.", f"base_model.model.{prefix}"
        )
        for prefix in ("bert.", "0.model.", "0.auto_model.")
    ]
    with LLM(model, "embed") as engine:
        outputs = engine.encode([PROMPT] * 3, None, list(map(request, folders)))
    for output in outputs:
        assert_exact(output, model, plain, "embed")


def test_adapter_saved_by_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    model = tiny_model("bert")
    torch.manual_seed(0)
    stack = [modules.Transformer(model), modules.Pooling(64, "cls"), modules.Dense(64, 24)]
    encoder = SentenceTransformer(modules=[*stack, modules.Normalize()], device="cpu")
    encoder.add_adapter(adapted(load_base(model, "embed"), task="embed").peft_config["default"])
    with torch.no_grad():
        for name, parameter in encoder.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.05)
    encoder.save_pretrained(str(tmp_path), create_model_card=False)

    prompt = {"prompt_token_ids": encoder.preprocess([PROMPT])["input_ids"][0].tolist()}
    with LLM(model, "embed") as engine:
        (output,) = engine.encode(prompt, None, request(tmp_path))
    expected = encoder.encode(PROMPT, convert_to_tensor=True)
    torch.testing.assert_close(output.outputs.data, expected, atol=1e-4, rtol=0)
    assert_exact(output, model, tmp_path, "embed")


@pytest.mark.parametrize("task", ["generate", "embed", "classify", "score"])
def test_one_prompt_with_and_without_an_adapter(task, tmp_path):
    model = tiny_model("llama", num_labels={"classify": 3, "score": 1}.get(task))
    folders = [make_adapter(model, tmp_path, task=task), None]
    with LLM(model, task) as engine:
        run, params = (engine.generate, GREEDY) if task == "generate" else (engine.encode, None)
        outputs = run([PROMPT] * 2, params, list(map(request, folders)))
    for output, folder in zip(outputs, folders, strict=True):
        assert_exact(output, model, folder, task)


def test_rank_64_over_multi_step_decoding_and_a_cached_prefix(tmp_path):
    folder = make_adapter(MODEL, tmp_path, r=64)
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=2)
    with LLM(MODEL, num_scheduler_steps=8, enable_prefix_caching=True) as engine:
        outputs = [engine.generate(PROMPT * 8, params, request(folder))[0] for _ in range(2)]
    assert outputs[1].num_cached_tokens > 0
    for output in outputs:
        assert_exact(output, MODEL, folder)


def test_a_reused_slot_keeps_nothing_of_the_last_adapter(tmp_path):
    large = make_adapter(MODEL, tmp_path / "large", r=32, use_dora=True, modules_to_save=["norm"])
    small = make_adapter(MODEL, tmp_path / "small", seed=1, r=4, target_modules=["q_proj"])
    with LLM(MODEL, max_loras=1) as engine:
        for folder in (large, small, None, large):
            assert_exact(generate(engine, folder), MODEL, folder)
        assert engine.stats().adapter_evictions >= 2


def test_checkpoints_of_one_name_do_not_share_a_prefix(llm, tmp_path):
    for seed, run in enumerate(("runA", "runB")):
        folder = make_adapter(MODEL, tmp_path / run / "checkpoint-100", seed)
        assert_exact(generate(llm, folder, "ab" * 100), MODEL, folder)


def test_files_overwritten_in_place(llm, tmp_path):
    folder = make_adapter(MODEL, tmp_path / "live", seed=11)
    before = generate(llm, folder, PROMPT * 8)
    assert_exact(before, MODEL, folder)
    shutil.copyfile(
        f"{make_adapter(MODEL, tmp_path / 'next', seed=12)}/{WEIGHTS}", f"{folder}/{WEIGHTS}"
    )
    after = generate(llm, folder, PROMPT * 8)
    assert after.lora_digest != before.lora_digest
    assert after.num_cached_tokens == 0
    assert_exact(after, MODEL, folder)


def test_rows_keep_their_order(llm, original, tmp_path):
    folders = [original, original, make_adapter(MODEL, tmp_path, seed=3), None, original]
    outputs = llm.generate([PROMPT] * 5, GREEDY, list(map(request, folders)))
    for output, folder in zip(outputs, folders, strict=True):
        assert_exact(output, MODEL, folder)


@pytest.mark.parametrize(
    ("options", "neutralise"),
    [
        ({}, lambda folder: edit_config(zero_b(folder), lora_alpha=0)),
        ({}, zero_b),
        ({"target_modules": ["embed_tokens", "lm_head"]}, zero_b),
    ],
)
def test_adapter_that_changes_nothing_runs_with_one_warning(options, neutralise, tmp_path, caplog):
    folder = neutralise(make_adapter(MODEL, tmp_path / "idle", **options))
    other = make_adapter(MODEL, tmp_path / "other")
    with (
        caplog.at_level(logging.WARNING, "raylora"),
        LLM(MODEL, max_loras=1, max_cpu_loras=1) as llm,
    ):
        first, _, again, base = (generate(llm, each) for each in (folder, other, folder, None))
    assert first.outputs[0].token_ids == again.outputs[0].token_ids == base.outputs[0].token_ids
    assert first.lora_digest is not None
    (warning,) = [message for message in caplog.messages if "changes nothing" in message]
    assert str(folder) in warning


@pytest.mark.parametrize("targets", ["all-linear", "listed"])
def test_tinkers_unembed_tokens_is_lm_head(targets, llm, tmp_path):
    """The base ties its embeddings, and only the output side may change."""
    linears = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    trained = train(MODEL, tmp_path / "peft", target_modules=[*linears, "lm_head"])
    save_adapter(trained, tmp_path / "tinker", save_embedding_layers=False)
    folder = rename_keys(tmp_path / "tinker", "lm_head", "model.unembed_tokens")
    listed = [*linears, "unembed_tokens"]
    edit_config(folder, target_modules=listed if targets == "listed" else targets)
    assert_exact(generate(llm, folder), MODEL, tmp_path / "peft")


def test_a_training_scripts_own_config_json_is_passed_over(llm, original, tmp_path):
    folder = copy(original, tmp_path / "a")
    (folder / "config.json").write_text("{'lr': 0.1}")
    assert_exact(generate(llm, folder), MODEL, original)


def test_alpha_zero_for_some_modules_switches_them_off(llm, original, tmp_path, caplog):
    folder = edit_config(copy(original, tmp_path / "a"), alpha_pattern={"o_proj": 0})
    with caplog.at_level(logging.WARNING, "raylora"):
        assert_exact(generate(llm, folder), MODEL, folder)
    assert "alpha is 0 for layers.0.self_attn.o_proj" in caplog.text


def test_added_rows_without_a_tokenizer_warn(llm, tmp_path, caplog):
    bare = tmp_path / "bare"
    train(MODEL, bare, vocab=VOCAB_SIZE + 17, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.save_pretrained(whole := copy(bare, tmp_path / "whole"))
    with caplog.at_level(logging.WARNING, "raylora"):
        assert generate(llm, whole, "<tool>").prompt_token_ids[-1] >= VOCAB_SIZE
        assert not caplog.messages
        assert_exact(generate(llm, bare, "<tool>"), MODEL, bare)
    (warning,) = caplog.messages
    assert "17 more token(s) than the base but no tokenizer" in warning


def test_another_base_name_only_warns(llm, original, tmp_path, caplog):
    name = f"unsloth/{tmp_path.name}-bnb-4bit"
    folder = edit_config(copy(original, tmp_path / "a"), base_model_name_or_path=name)
    with caplog.at_level(logging.WARNING, "raylora"):
        assert_exact(generate(llm, folder), MODEL, original)
    assert sum(name in message for message in caplog.messages) == 1


def test_biases_that_were_never_saved_only_warn(llm, original, tmp_path, caplog):
    folder = edit_config(copy(original, tmp_path / "a"), bias="lora_only")
    with caplog.at_level(logging.WARNING, "raylora"):
        assert_exact(generate(llm, folder), MODEL, folder)
    assert "no bias was saved" in caplog.text


def load(folder, base=None):
    weights = load_base(MODEL).state_dict()

    def from_checkpoint(module, name):
        return weights[f"{module}.{name}" if module == "lm_head" else f"model.{module}.{name}"]

    files, layout = AdapterSources().read(str(folder)), describe(MODEL, TASKS["generate"]).layout
    return load_adapter(files, layout, base or from_checkpoint, torch.float32, None)


def test_plain_lora_pays_for_nothing_else(original):
    adapter = load(original, base=lambda *_: pytest.fail("plain LoRA read the base"))
    assert not adapter.patches
    assert (adapter.table[:, [Column.GAIN, Column.SHIFT]] < 0).all()
    offsets = adapter.table[:-1, [Column.A, Column.B]].ravel()
    assert list(offsets) == sorted(offsets), "not laid out in the order that layers run"


def test_frozen_and_tied_copies_take_no_room(tmp_path):
    make_adapter(MODEL, tmp_path / "frozen", r=1, target_modules=["embed_tokens", "lm_head"])
    assert load(tmp_path / "frozen").weights.numel() < VOCAB_SIZE * 64 / 10
    for rows in (None, [VOCAB_SIZE]):
        options = {"r": 1, "target_modules": ["q_proj"], "trainable_token_indices": rows}
        train(MODEL, tmp_path / "tied", vocab=VOCAB_SIZE + 1, **options)
        assert load(tmp_path / "tied").weights.numel() < VOCAB_SIZE * 64 * 1.1


def test_saved_values_that_never_trained_change_nothing(tmp_path, caplog):
    import peft

    options = {"bias": "all", "modules_to_save": ["norm"], "trainable_token_indices": [5]}
    config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True, **options)
    with caplog.at_level(logging.WARNING, "raylora"):
        load(save_adapter(peft.get_peft_model(load_base(MODEL), config), tmp_path))
    assert "changes nothing" in caplog.text
