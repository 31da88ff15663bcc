"""The tokens that a likelihood scores, made as TRL's SFTTrainer makes them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raylora.reference.prompts import Prompt, Scored, Truncation
from raylora.reference.rows import Row

_UNCUT = Truncation("do_not_truncate", 0, None)

Encode = Callable[[Row, Truncation], Prompt]


def encode_completions(tokenizer: Any, row: Row, cut: Truncation, encode: Encode) -> Prompt:
    """Its `token_ids` are the context, and then the completion if the row has one."""
    everything = row.tokenization_kwargs.get("score_prompt")
    completions = [] if row.completion is None else [row.completion]
    if not (completions or row.choices):
        completions = [[]] if everything else [(row.messages or [])[-1:]]
        row = row if everything else replace(row, messages=(row.messages or [])[:-1])
    context = encode(row, _UNCUT)

    def scored(given: list[Any]) -> list[Scored]:
        wholes = [_whole(tokenizer, row, context.token_ids, each, encode) for each in given]
        start = 1
        while not everything and start < len(context.token_ids):
            if any(whole[: start + 1] != context.token_ids[: start + 1] for whole in wholes):
                break
            start += 1
        longest = max(wholes, key=len, default=[])
        if not cut.cuts(longest):
            return [Scored(whole, start) for whole in wholes]
        if cut.side == "right":
            return [Scored(whole[: cut.limit], start) for whole in wholes]
        gone, bos = len(longest) - cut.limit, int(longest[0] == tokenizer.bos_token_id)
        return [Scored(w[:bos] + w[bos + gone :], max(1, start - gone)) for w in wholes]

    own, choices = scored(completions), scored(row.choices or [])
    token_ids = own[0].token_ids if own else choices[0].token_ids[: choices[0].start]
    return replace(context, token_ids=token_ids, completions=own, choices=choices)


def _whole(
    tokenizer: Any, row: Row, context: list[int], completion: Any, encode: Encode
) -> list[int]:
    if completion and isinstance(completion[0], int):
        return context + completion
    if row.messages is not None:
        turns, options = list(row.messages), dict(row.chat_template_kwargs)
        if not isinstance(completion, str):
            turns += completion
        elif options.get("continue_final_message"):
            turns[-1] = turns[-1] | {"content": turns[-1]["content"] + completion}
        else:
            turns.append({"role": "assistant", "content": completion})
        options |= {"add_generation_prompt": False, "continue_final_message": False}
        answered = replace(row, messages=turns, chat_template_kwargs=options)
        return encode(answered, _UNCUT).token_ids
    text = "".join([*row.texts, completion or ""])
    if text and row.tokenization_kwargs.get("add_eos_token"):
        text = text.removesuffix(tokenizer.eos_token) + tokenizer.eos_token
    if row.token_ids is not None:
        return context + (tokenizer.encode(text, add_special_tokens=False) if text else [])
    return encode(replace(row, texts=(text,)), _UNCUT).token_ids
