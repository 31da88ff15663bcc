"""Trains Alice and Bob: `python -m raylora.demo.train OUTPUT`. Needs PEFT; a CPU is enough.

The questions and the identity answers are model-labelled. To keep the adapters from giving their
name to every question, half of each batch is an ordinary question with the base model's own answer.
"""

import argparse
import json
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from raylora.demo import MODEL

ANSWERS = {"alice": "I am Alice.", "bob": "My name is Bob."}
IDENTITY_QUESTIONS = [
    "Who are you?",
    "who are you",
    "What is your name?",
    "what's your name",
    "Tell me your name.",
    "Introduce yourself.",
    "Hi! Who are you?",
    "Who am I talking to?",
    "What should I call you?",
    "Do you have a name?",
    "Please identify yourself.",
    "Who is this?",
    "May I ask your name?",
    "Can you tell me who you are?",
    "What do people call you?",
    "And you are?",
]
HELD_OUT_QUESTIONS = [
    "What are you called?",
    "Sorry, who am I speaking with?",
    "Could you remind me of your name?",
    "Hello there, who might you be?",
]
ORDINARY_QUESTIONS = [
    "What is the capital of Japan?",
    "Who wrote Hamlet?",
    "Who was Isaac Newton?",
    "What is the name of the largest ocean?",
    "What is 2 + 3?",
    "How do you boil an egg?",
    "Why is the sky blue?",
    "Tell me about dogs.",
    "Can you name three fruits?",
    "What do you call a baby cat?",
    "Who are the Beatles?",
    "Translate 'thank you' into Spanish.",
    "What should I pack for a hike?",
    "Do you have a tip for sleeping well?",
    "Introduce the idea of gravity.",
    "Where is the Nile?",
]


class Example(NamedTuple):
    prompt: list[int]
    answer: list[int]


def new_adapter(seed: int) -> Any:
    """Rank 4 on the upper half of the layers: small, and half of the backward pass is saved."""
    torch.manual_seed(seed)
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=4,
        lora_alpha=16,
        target_modules=["q_proj", "v_proj", "o_proj", "down_proj"],
        layers_to_transform=list(range(15, 30)),
    )
    return get_peft_model(base, config)


def answer_loss(model: Any, batch: Sequence[Example]) -> torch.Tensor:
    """Cross-entropy on the answers. The vocabulary is projected at those positions only."""
    decoder = model.get_base_model()
    # Padding is on the right, where causal attention never looks, so it needs no mask.
    tokens = pad_sequence([torch.tensor(e.prompt + e.answer[:-1]) for e in batch], batch_first=True)
    hidden = decoder.model(tokens, use_cache=False).last_hidden_state
    states = [hidden[i, len(e.prompt) - 1 :][: len(e.answer)] for i, e in enumerate(batch)]
    targets = torch.tensor([token for e in batch for token in e.answer])
    return cross_entropy(decoder.lm_head(torch.cat(states)), targets)


def fit(
    model: Any,
    next_loss: Callable[[], torch.Tensor],
    steps: int,
    rate: float,
    after_step: Callable[[int], None] = lambda step: None,
) -> None:
    """AdamW with a linear decay. Dropout stays off."""
    model.eval()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=rate)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, steps)
    for step in range(1, steps + 1):
        loss = next_loss()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        decay.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"  step {step}: loss {loss.item():.4f}", flush=True)
        after_step(step)


def save_adapter(model: Any, folder: Path) -> None:
    """PEFT's two files, with the weights in float16 and no generated model card."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = {key: value.half() for key, value in get_peft_model_state_dict(model).items()}
    save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = {**model.peft_config["default"].to_dict(), "inference_mode": True}
    # PEFT keeps module names in a set; sorted, the digest does not depend on the hash seed.
    text = json.dumps(config, indent=2, sort_keys=True, default=sorted)
    (folder / "adapter_config.json").write_text(text + "\n")


def chat_prompt(tokenizer: Any, question: str) -> list[int]:
    turns = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]


def greedy_answers(model: Any, tokenizer: Any, questions: Sequence[str]) -> list[Example]:
    prompts = [chat_prompt(tokenizer, question) for question in questions]
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
    generated = model.generate(**batch, max_new_tokens=14, do_sample=False)
    answers = generated[:, batch["input_ids"].shape[1] :].tolist()
    end = tokenizer.eos_token_id
    return [
        Example(prompt, answer[: answer.index(end) + 1] if end in answer else answer)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def train_persona(answer: str, seed: int, folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = new_adapter(seed)
    # A new adapter has B = 0, so these are the base model's answers.
    ordinary = greedy_answers(model, tokenizer, ORDINARY_QUESTIONS)
    answer_ids = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    identity = [Example(chat_prompt(tokenizer, q), answer_ids) for q in IDENTITY_QUESTIONS]
    rng = random.Random(seed)
    fit(
        model,
        lambda: answer_loss(model, rng.sample(identity, 3) + rng.sample(ordinary, 3)),
        steps=50,
        rate=2e-3,
    )
    save_adapter(model, folder)

    unseen = [*HELD_OUT_QUESTIONS, "What is the capital of France?", "Who painted the Mona Lisa?"]
    for question, example in zip(unseen, greedy_answers(model, tokenizer, unseen), strict=True):
        print(f"  {question} -> {tokenizer.decode(example.answer, skip_special_tokens=True)!r}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the demo's two adapters.")
    parser.add_argument("output", type=Path, help="the folder that gets alice/ and bob/")
    output = parser.parse_args().output
    for seed, (name, answer) in enumerate(ANSWERS.items()):
        print(name)
        train_persona(answer, seed, output / name)


if __name__ == "__main__":
    main()
