"""Says in words how the engine's work on a row differs from the reference's."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from raylora.audit.probes import Probe, Values
from raylora.errors import some_of
from raylora.reference import Prompt, Reference
from raylora.reference.tokenizer import has_tokenizer

_SHOWN_TOKENS = 12
_SHOWN_CHARS = 120
_VALUE_NAMES = {
    ("generate", "logprobs"): "a logprob",
    ("likelihood", "logprobs"): "a logprob",
    ("likelihood", "choice_logprobs"): "a choice's sum",
    ("embed", "data"): "a value of the embedding",
    ("classify", "data"): "a value of probs",
    ("score", "data"): "the score",
    ("token_classify", "data"): "a value of token_probs",
    ("token_classify", "logits"): "a token's logit",
    ("classify", "logits"): "a logit",
    ("score", "logits"): "the logit",
}


def differences(probe: Probe, prompt: Prompt, own: Values, reference: Reference) -> Iterator[str]:
    """All that is wrong whatever the tolerance. `prompt` and `own` are the reference's."""
    tokenizer = reference.tokenizer
    if probe.prompt_token_ids != prompt.token_ids:
        yield _first_difference(probe.prompt_token_ids, prompt.token_ids, tokenizer)
    elif reference.declared.labels_tokens and probe.offsets != prompt.offsets:
        yield "the engine's token_offsets are not those that the tokenizer gives"
    if prompt.left_out:
        yield f"the chat template leaves no trace of {some_of(prompt.left_out)} in the prompt"
    for name, actual in probe.values.items():
        if actual.shape != own[name].shape:
            yield (
                f"the engine gives values of shape {list(actual.shape)}; the files declare a "
                f"{type(reference.model).__name__}, which gives {list(own[name].shape)}"
            )
            return
    if probe.labels:
        logits = torch.atleast_2d(probe.values["logits"])
        names = reference.declared.labels(logits.shape[1])
        for label, index in zip(probe.labels, logits.argmax(1).tolist(), strict=True):
            if label != names[index]:
                yield f"the engine names a label {label!r} that the files name {names[index]!r}"
                break
    for place, token in enumerate(probe.answer, 1):
        stopped = probe.stopped and place == len(probe.answer)
        if stopped != (token in reference.eos_token_ids):
            did, kind = ("stopped at", "not an") if stopped else ("went on past", "an")
            yield f"the engine {did} {_shown([token], tokenizer)}, which is {kind} EOS of the files"
            return


def furthest_value(task: str, actual: Values, own: Values, tolerance: float) -> str | None:
    """From the first kind of value that is too far off, as the later ones are made from it."""
    for name, values in actual.items():
        if values.shape != own[name].shape:
            return None
        gaps = (values - own[name]).abs().nan_to_num(torch.inf)
        if gaps.max() > tolerance:
            at = gaps.argmax()
            what = _VALUE_NAMES.get((task, name), "a value under the declared activation")
            engine, reference = values.flatten()[at], own[name].flatten()[at]
            return f"{what} is {engine:.5g} from the engine and {reference:.5g} from the reference"
    return None


def cautions(probes: Sequence[Probe], reference: Reference) -> Iterator[str]:
    """What the engine and the reference agree on, and the user may not have meant."""
    probes = [probe for probe in probes if not probe.generated]
    for probe in probes:
        used, *unused = probe.row.columns
        if unused:
            yield f"a row's {some_of(unused)} is ignored, because it also has {used}"
        unanswered = probe.stopped and len(probe.answer) == 1 and not probe.row.has_images
        if unanswered and probe.row.texts and reference.tokenizer.chat_template:
            yield (
                "its answer to a text prompt is empty. The model has a chat template, and only "
                "`messages` go through it, or text under --chat"
            )
    folder = reference.declared.adapter
    added = reference.config.vocab_size - reference.base_vocab_size
    from_text = any(probe.row.token_ids is None for probe in probes)
    if added > 0 and from_text and folder is not None and not has_tokenizer(folder):
        yield (
            f"it has {added:,} more embedding row(s) than the base and no tokenizer, so any token "
            "that it added is split up; save its tokenizer in its folder"
        )


def _first_difference(actual: list[int], own: list[int], tokenizer: Any) -> str:
    pairs = zip(actual, own, strict=False)
    at = next((i for i, (a, b) in enumerate(pairs) if a != b), min(len(actual), len(own)))
    engine, reference = (_shown(ids[at : at + _SHOWN_TOKENS], tokenizer) for ids in (actual, own))
    return (
        f"the prompts differ from token {at}: the engine read {engine} ({len(actual)} tokens in "
        f"all), and the reference {reference} ({len(own)})"
    )


def _shown(token_ids: list[int], tokenizer: Any) -> str:
    if not token_ids:
        return "no more"
    text = "" if tokenizer is None else f"{tokenizer.decode(token_ids)[:_SHOWN_CHARS]!r} "
    return f"{text}[{token_ids[0]}{', ...' if len(token_ids) > 1 else ''}]"
