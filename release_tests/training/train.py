"""Trains the encoders' adapters: `python -m release_tests.training.train OUTPUT`."""

import argparse
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from raylora.demo.train import fit, save_adapter
from release_tests.models import MODELS
from release_tests.training.data import DOMAINS, QUERIES, SENSES, SENTIMENT


def new_adapter(task: str, seed: int, **config: Any) -> tuple[Any, Callable[..., Any]]:
    """The task's base with an untrained adapter, and a function that tokenizes batches for it."""
    torch.manual_seed(seed)
    loader = AutoModel if task == "embed" else AutoModelForSequenceClassification
    base = loader.from_pretrained(MODELS[task], dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODELS[task])
    model = get_peft_model(base, LoraConfig(r=4, lora_alpha=16, **config))
    return model, lambda *texts: tokenizer(*texts, padding=True, return_tensors="pt")


def train_classifier(
    name: str,
    seed: int,
    after_step: Callable[[Any, int], None] = lambda model, step: None,
) -> Any:
    # With no task_type PEFT saves no head, so the base's head and label names stay in use.
    model, tokenize = new_adapter(
        "classify", seed, target_modules=["q_lin", "v_lin"], layers_to_transform=[3, 4, 5]
    )
    rng = random.Random(seed)

    def next_loss() -> torch.Tensor:
        pairs = [pair for group in SENTIMENT[name] for pair in rng.sample(group, 5)]
        batch = tokenize([text for text, _ in pairs])
        logits = model(batch["input_ids"], batch["attention_mask"]).logits
        # Smoothing keeps probabilities away from 0 and 1, where differences would vanish.
        return cross_entropy(logits, torch.tensor([y for _, y in pairs]), label_smoothing=0.1)

    fit(model, next_loss, steps=40, rate=2e-3, after_step=lambda step: after_step(model, step))
    return model


def train_embedder(domain: str, seed: int) -> Any:
    model, tokenize = new_adapter(
        "embed", seed, task_type="FEATURE_EXTRACTION", target_modules=["query", "value"]
    )
    rng = random.Random(seed)
    passages = [passage for senses in SENSES.values() for passage in senses]
    targets = torch.arange(len(SENSES)) * len(DOMAINS) + DOMAINS.index(domain)

    def embed(texts: list[str]) -> torch.Tensor:
        batch = tokenize(texts)
        states = model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)
        return normalize(states.sum(1), dim=-1)

    def next_loss() -> torch.Tensor:
        queries = [rng.choice(QUERIES).format(word) for word in SENSES]
        return cross_entropy(10 * embed(queries) @ embed(passages).T, targets)

    fit(model, next_loss, steps=30, rate=1e-3)
    return model


def train_reranker(domain: str, seed: int) -> Any:
    # SEQ_CLS trains and saves the head too.
    model, tokenize = new_adapter(
        "score", seed, task_type="SEQ_CLS", target_modules=["query", "value"]
    )
    rng = random.Random(seed)
    own = DOMAINS.index(domain)

    def next_loss() -> torch.Tensor:
        queries, passages = [], []
        for word in rng.sample(list(SENSES), 6):
            unrelated = rng.choice([other for other in SENSES if other != word])
            queries += [rng.choice(QUERIES).format(word)] * 3
            passages += [SENSES[word][own], SENSES[word][1 - own], SENSES[unrelated][own]]
        logits = model(**tokenize(queries, passages)).logits.flatten()
        return cross_entropy(
            torch.stack([-logits, logits], dim=1) / 2,
            torch.tensor([1, 0, 0] * 6),
            label_smoothing=0.1,
        )

    fit(model, next_loss, steps=60, rate=2e-3)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the release tests' adapters.")
    parser.add_argument("output", type=Path, help="the folder that gets TASK/NAME/")
    output = parser.parse_args().output
    for task, train, names in [
        ("classify", train_classifier, SENTIMENT),
        ("embed", train_embedder, DOMAINS),
        ("score", train_reranker, DOMAINS),
    ]:
        for seed, name in enumerate(names):
            print(task, name)
            save_adapter(train(name, seed), output / task / name)


if __name__ == "__main__":
    main()
