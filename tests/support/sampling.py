"""Drives completions and the sampler on given logits, with no model."""

import functools

import tokenizers
import torch
from tokenizers import decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from raylora.engine.completion import Completion, SampledToken
from raylora.engine.sampling.sampler import Sampler
from raylora.params import SamplingParams
from raylora.text.grammar import GrammarCompiler
from raylora.text.prompt_processor import PromptProcessor
from raylora.text.tokenizer import Tokenizer
from tests.support.tiny import EOS, VOCAB_SIZE, tiny_model


@functools.cache
def tiny_codec(family="llama"):
    return PromptProcessor.load(tiny_model(family), None, False, [EOS])


@functools.cache
def sentencepiece_codec():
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
    return codec_of(backend)


def codec_of(backend):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return PromptProcessor(Tokenizer(tokenizer), None, [], GrammarCompiler())


def ids_of(text, processor=None):
    return (processor or tiny_codec()).tokenizer.encode(text, None, False).ids


def completion(
    index=0, prompt=(5,), processor=None, vocab_size=VOCAB_SIZE, fallback_seed=0, **params
):
    params = SamplingParams(**{"max_tokens": 200} | params)
    processor = processor or tiny_codec()
    return Completion(
        params, index, prompt, processor, vocab_size, params.max_tokens, fallback_seed
    )


def feed(sample, token_ids):
    """Appends tokens until the sample stops."""
    for token_id in token_ids:
        if sample.finish_reason is None:
            sample.append(SampledToken(token_id))
    return sample


def step(logits, samples, positions=None):
    positions = positions or [len(sample.token_ids) for sample in samples]
    return Sampler(logits.device).sample(logits.clone(), samples, positions).read()


def run_to_end(samples, width=VOCAB_SIZE, seed=0):
    """Samples from random logits until each has stopped."""
    generator = torch.Generator().manual_seed(seed)
    while running := [sample for sample in samples if sample.finish_reason is None]:
        logits = torch.randn(len(running), width, generator=generator)
        for sample, token in zip(running, step(logits, running), strict=True):
            sample.append(token)
    return [sample.output() for sample in samples]
