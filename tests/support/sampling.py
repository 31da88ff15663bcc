"""Drives completions and the sampler on given logits, with no model."""

import functools
from collections import namedtuple

import numpy as np
import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from raylora.engine.completion import Completion
from raylora.engine.plan import SAMPLING_ROW
from raylora.engine.sampling import sampler
from raylora.engine.scheduling.sampling_plan import plan_sampling
from raylora.params import SamplingParams
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.tokenizer import Tokenizer
from tests.support.tiny import EOS, VOCAB_SIZE, tiny_model

FILTERS = [
    {"temperature": 0, "logprobs": 5},
    {"temperature": 0.7},
    {"top_k": 50, "top_p": 0.9},
    {"top_p": 0.8, "min_p": 0.01, "logprobs": 0},
    {"repetition_penalty": 1.3, "logit_bias": {5: 20}, "min_tokens": 3},
    {"temperature": 5, "top_k": 3},
    {"temperature": 3, "top_p": 0.1},
    {"temperature": 2, "top_p": 0.95},
]


@functools.cache
def tiny_processor(family="llama"):
    return PromptProcessor.load(tiny_model(family), None, False, [EOS])


@functools.cache
def sentencepiece_processor():
    """As Llama 2's: a space is part of the next word, and rare characters fall back to bytes."""
    pieces = ["<s>", "<pad>", "</s>", "<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b"), ("▁a", "b")]
    pieces += ["▁", "a", "b", *("".join(merge) for merge in merges)]
    vocab = {piece: token_id for token_id, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(models.BPE(vocab, merges, byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(left=1, content=" "),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return processor_of(backend)


def processor_of(backend):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return PromptProcessor(Tokenizer(tokenizer), None, [])


def ids_of(text, processor=None):
    return (processor or tiny_processor()).tokenizer.encode(text, None, False).ids


def completion(
    index=0, prompt=(5,), processor=None, vocab_size=VOCAB_SIZE, fallback_seed=0, **params
):
    params = SamplingParams(**{"max_tokens": 200} | params)
    processor = processor or tiny_processor()
    return Completion(
        params, index, prompt, processor, vocab_size, params.max_tokens, fallback_seed
    )


def feed(sample, token_ids):
    """Appends tokens until the sample stops."""
    for token_id in token_ids:
        if sample.finish_reason is None:
            sample.append(token_id)
    return sample


Token = namedtuple("Token", "token_id peak scores")


def launch(logits, samples, positions=None, draw=None, logprobs_mode="raw_logprobs"):
    positions = np.array(positions or [len(sample.token_ids) for sample in samples])
    params = np.array([sample.sampling_row for sample in samples], SAMPLING_ROW)
    special = {row: sample for row, sample in enumerate(samples) if sample.has_logits_processors}
    plan = plan_sampling(np.arange(len(samples)), params, positions, special)
    return sampler.sample(logits, plan, draw, logprobs_mode)


def tokens_of(sampled):
    token_ids, peaks, scores = sampled.read()
    return list(map(Token, token_ids, peaks, map(scores.get, range(len(peaks)))))


def step(logits, samples, positions=None):
    return tokens_of(launch(logits.clone(), samples, positions))


def run_to_end(samples, width=VOCAB_SIZE, seed=0):
    """Samples from random logits until each has stopped."""
    generator = torch.Generator().manual_seed(seed)
    while running := [sample for sample in samples if sample.finish_reason is None]:
        logits = torch.randn(len(running), width, generator=generator)
        for row, sample in zip(logits, running, strict=True):
            row[sample.vocab_size :] = -torch.inf  # As the head leaves them.
        for sample, token in zip(running, step(logits, running), strict=True):
            sample.append(*token)
    return [sample.output() for sample in samples]
