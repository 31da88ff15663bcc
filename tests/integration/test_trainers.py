"""Folders that real trainers wrote give, from text or messages, what the trainer's model gives."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig
from sentence_transformers import (
    CrossEncoder,
    CrossEncoderTrainer,
    CrossEncoderTrainingArguments,
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss, CrossEntropyLoss
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from raylora import LLM, PoolingParams, SamplingParams
from raylora.audit.check import Checker
from tests.support.adapter_files import request
from tests.support.tiny import CHAT_TEMPLATE, tiny_model

QUESTIONS = ["Who are you?", "What is 2 + 2?", "Name a Colour.", "Say it again. " * 6]
ANSWERS = ["A model.", "Four", "Naïve blue", "It. " * 12]
CHATS = [
    [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in zip(QUESTIONS, ANSWERS, strict=True)
]
PAIRS = list(zip(QUESTIONS, ANSWERS, strict=True))
CHATML = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def arguments(kind, folder, **options):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no"}
    steps = {"max_steps": 2, "save_steps": 2, "learning_rate": 2e-2}
    machine = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    return kind(str(folder), per_device_train_batch_size=4, **quiet | steps | machine | options)


def saved(trainer, folder):
    """Both things that a run leaves: its last checkpoint, and the folder of `save_model`."""
    trainer.train()
    trainer.save_model(str(folder / "final"))
    trainer.model.eval()
    return [folder / "checkpoint-2", folder / "final"]


def edited_base(folder, source, *edits):
    """Each edit is a JSON file's name and new values for it."""
    shutil.copytree(source, folder)
    for name, values in edits:
        path = Path(folder, name)
        path.write_text(json.dumps(json.loads(path.read_text()) | values))
    return str(folder)


def assert_trained(actual, expected, untrained=None):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)
    assert untrained is None or (expected - untrained).abs().max() > 1e-2


def assert_check_passes(base, task, folders):
    findings = Checker(base, task).check(list(map(str, folders)))
    assert [(f.verdict, f.warnings) for f in findings] == [("ok", [])] * len(folders)


def pooled(llm, prompts, folder, field="data", params=None):
    outputs = llm.encode(prompts, params, request(folder))
    return torch.stack([torch.as_tensor(getattr(output.outputs, field)) for output in outputs])


@pytest.mark.parametrize("kind", ["chat", "text", "cloned template"])
def test_sft_trainer(kind, tmp_path):
    base, options, lora = tiny_model("llama"), {}, {}
    data = {"messages": CHATS}
    if kind == "text":
        data = {"prompt": QUESTIONS, "completion": ANSWERS}
    elif kind == "cloned template":  # It adds tokens, and ends a turn with one of them.
        donor = transformers.AutoTokenizer.from_pretrained(base)
        donor.add_special_tokens({"eos_token": "<|end|>", "extra_special_tokens": ["<|start|>"]})
        donor.chat_template = CHATML
        donor.save_pretrained(tmp_path / "donor")
        options, lora = (
            {"chat_template_path": str(tmp_path / "donor")},
            {"modules_to_save": ["lm_head"]},
        )
    trainer = trl.SFTTrainer(
        base,
        arguments(trl.SFTConfig, tmp_path, **options),
        train_dataset=Dataset.from_dict(data),
        peft_config=LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **lora),
    )
    folders = saved(trainer, tmp_path)
    tokenizer, trained_on = trainer.processing_class, trainer.train_dataset[0]["input_ids"]
    prompt = QUESTIONS[0] if kind == "text" else {"messages": CHATS[0][:1]}
    greedy = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    forced = SamplingParams(temperature=0, logit_bias={tokenizer.eos_token_id: 100})

    with LLM(base) as llm:
        for folder in folders:
            (output,) = llm.generate([prompt], greedy, request(folder))
            given, sample = output.prompt_token_ids, output.outputs[0]
            answer = tokenizer(ANSWERS[0], add_special_tokens=False).input_ids
            assert [*given, *answer, tokenizer.eos_token_id] == trained_on

            ids = torch.tensor([given + sample.token_ids[:-1]])
            with torch.no_grad():
                best = trainer.model(ids).logits[0, len(given) - 1 :].log_softmax(-1).max(-1)
                with trainer.model.disable_adapter():
                    plain = trainer.model(ids).logits[0, len(given) - 1 :].log_softmax(-1).amax(-1)
            assert sample.token_ids == best.indices.tolist()
            logprobs = [next(iter(position.values())).logprob for position in sample.logprobs]
            assert_trained(torch.tensor(logprobs), best.values, plain)

            (ended,) = llm.generate([prompt], forced, request(folder))
            assert (ended.outputs[0].finish_reason, ended.outputs[0].text) == ("stop", "")
    assert_check_passes(base, "generate", folders)


@pytest.mark.parametrize(
    ("config_pad", "tokenizer_pad", "chats"),
    [(None, None, True), (None, None, False), (None, "</s>", True), (2, "<pad>", True)],
    ids=["no pad", "no pad, text", "pad only in the tokenizer", "another pad in the config"],
)
def test_reward_trainer(config_pad, tokenizer_pad, chats, tmp_path):
    """TRL pads with the tokenizer's pad token, else with EOS, and records it in the tokenizer."""
    base = edited_base(
        tmp_path / "base",
        tiny_model("llama"),
        ("config.json", {"pad_token_id": config_pad}),
        ("tokenizer_config.json", {"pad_token": tokenizer_pad}),
    )
    chosen = CHATS if chats else [" ".join(pair) for pair in PAIRS]
    trainer = trl.RewardTrainer(
        base,
        arguments(trl.RewardConfig, tmp_path),
        train_dataset=Dataset.from_dict({"chosen": chosen, "rejected": chosen[::-1]}),
        peft_config=LoraConfig(target_modules="all-linear", task_type="SEQ_CLS"),
    )
    folders = saved(trainer, tmp_path)
    batch = trainer.data_collator(list(trainer.train_dataset))
    inputs = {name: batch[name][: len(chosen)] for name in ("input_ids", "attention_mask")}
    with torch.no_grad():
        expected = trainer.model(**inputs).logits
        with trainer.model.disable_adapter():
            plain = trainer.model(**inputs).logits

    prompts = [{"messages": chat} for chat in chosen] if chats else chosen
    with LLM(base, "classify") as llm:
        for folder in folders:
            assert_trained(pooled(llm, prompts, folder, "logits"), expected, plain)
    assert_check_passes(base, "classify", folders)


def without_chat_template(folder, source):
    return str(shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.jinja")))


@pytest.mark.parametrize(("family", "mode"), [("bert", "mean"), ("qwen3", "lasttoken")])
def test_sentence_transformer_trainer(family, mode, tmp_path):
    base = tiny_model(family)
    if family == "bert":
        base = without_chat_template(tmp_path / "base", base)
    torch.manual_seed(0)
    stack = [
        modules.Transformer(base, max_seq_length=48),
        modules.Pooling(64, mode, include_prompt=False),
        modules.Dense(64, 16),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=stack, device="cpu", prompts={"query": "query: "})
    plain = model.encode(QUESTIONS, prompt_name="query", convert_to_tensor=True)
    model.add_adapter(LoraConfig(target_modules="all-linear", task_type="FEATURE_EXTRACTION"))
    trainer = SentenceTransformerTrainer(
        model,
        arguments(SentenceTransformerTrainingArguments, tmp_path, prompts={"anchor": "query: "}),
        train_dataset=Dataset.from_dict({"anchor": QUESTIONS, "positive": ANSWERS}),
        loss=MultipleNegativesRankingLoss(model),
    )
    folders = saved(trainer, tmp_path)
    queries = model.encode(QUESTIONS, prompt_name="query", convert_to_tensor=True)
    documents = model.encode(ANSWERS, convert_to_tensor=True)

    params = [PoolingParams(prompt_name="query")] * 4 + [PoolingParams()] * 4
    with LLM(base, "embed") as llm:
        for folder in folders:
            actual = pooled(llm, QUESTIONS + ANSWERS, folder, params=params)
            assert_trained(actual[:4], queries, plain)
            assert_trained(actual[4:], documents)
    assert_check_passes(base, "embed", folders)


@pytest.mark.parametrize(
    ("family", "labels", "options"),
    [
        ("bert", 1, {"activation_fn": torch.nn.Identity(), "max_length": 48}),
        ("bert", 3, {"prompts": {"nli": "Judge: "}, "default_prompt_name": "nli"}),
        ("qwen2", 1, {"processor_kwargs": {"chat_template": CHAT_TEMPLATE}, "max_length": 64}),
    ],
    ids=["identity, cut", "three labels and a prompt", "a decoder with a template"],
)
def test_cross_encoder_trainer(family, labels, options, tmp_path):
    base = without_chat_template(tmp_path / "base", tiny_model(family, num_labels=labels))
    model = CrossEncoder(base, device="cpu", **options)
    plain = model.predict(PAIRS, convert_to_tensor=True).view(4, labels)
    model.add_adapter(LoraConfig(target_modules="all-linear", task_type="SEQ_CLS"))
    targets = [1.0, 0.0, 1.0, 0.0] if labels == 1 else [0, 1, 2, 0]
    trainer = CrossEncoderTrainer(
        model,
        arguments(CrossEncoderTrainingArguments, tmp_path),
        train_dataset=Dataset.from_dict({"query": QUESTIONS, "text": ANSWERS, "label": targets}),
        loss=(BinaryCrossEntropyLoss if labels == 1 else CrossEntropyLoss)(model),
    )
    folders = saved(trainer, tmp_path)
    expected = model.predict(PAIRS, convert_to_tensor=True).view(4, labels)

    task = "score" if labels == 1 else "classify"
    with LLM(base, task) as llm:
        for folder in folders:
            assert_trained(pooled(llm, PAIRS, folder, "activated"), expected, plain)
    assert_check_passes(base, task, folders)
