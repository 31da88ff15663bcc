"""The tokens of a prompt with a given completion, and which of them are the completion's.

As TRL trains them: the two are tokenised together, and the completion starts where that first
differs from the prompt alone.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from raylora.errors import NotQuickError, RequestError
from raylora.params import LikelihoodParams
from raylora.requests import Prompt
from raylora.text.prompt_encoder import PromptEncoder
from raylora.text.truncation import Tokenization
from raylora.values import as_dict, as_list, as_switch, as_text, parse_json, shown

# Over all of a row's choices, each with the prompt.
MAX_SCORED_TOKENS = 5_000_000
# A row that is to be truncated is first tokenised whole, up to this many tokens.
_UNCUT_TOKENS = 1 << 17
_QUICK_CHOICES = 16
_OWN_OPTIONS = ("add_eos_token", "score_prompt")


class Continued(NamedTuple):
    token_ids: list[int]
    # The tokens from here on are scored. At least 1, since nothing predicts the first.
    start: int


class CompletionEncoder:
    """For one row."""

    def __init__(self, encode: PromptEncoder) -> None:
        max_len = encode.max_len
        options = as_dict("tokenization_kwargs", encode.tokenization_kwargs)
        self._adds_eos, self._scores_prompt = (
            as_switch(name, options.pop(name, None) or False) for name in _OWN_OPTIONS
        )
        how = self._how = Tokenization.read(options, max_len, False, True, encode.quick)
        self._processor, self._vocab_size = encode.processor, encode.vocab_size
        self._encode = replace(
            encode,
            tokenization_kwargs={"add_special_tokens": how.add_special_tokens},
            max_len=max_len if how.strategy == "do_not_truncate" else max(max_len, _UNCUT_TOKENS),
            truncate=False,
        )

    def __call__(self, prompt: Prompt, params: LikelihoodParams) -> list[Continued]:
        """The completion, unless the row has only choices; then each choice."""
        if self._how.quick and len(params.choices or ()) > _QUICK_CHOICES:
            raise NotQuickError("many choices")
        fields, completion = _fields(prompt), params.completion
        if completion is None and not params.choices:
            if self._scores_prompt:
                return self._cut([Continued(self._whole(fields, None, []), 1)])
            fields, completion = _without_last_turn(fields)
        context = self._encode(fields).token_ids
        if (total := len(context) * len(params.choices or ())) > MAX_SCORED_TOKENS:
            raise RequestError(
                f"the choices, each with the prompt, have more than {total:,} tokens; the limit "
                f"is {MAX_SCORED_TOKENS:,}"
            )
        groups = [[] if completion is None else [completion], params.choices or []]
        return [each for group in groups if group for each in self._after(fields, context, group)]

    def _after(
        self, fields: dict[str, Any], context: list[int], completions: Sequence[Any]
    ) -> list[Continued]:
        """They start at one token, so that sums compare even if one merges with the prompt."""
        wholes = [self._whole(fields, completion, context) for completion in completions]
        shared = min(_shared_length(context, whole) for whole in wholes)
        start = 1 if self._scores_prompt else max(1, shared)
        return self._cut([Continued(whole, start) for whole in wholes])

    def _whole(self, fields: dict[str, Any], completion: Any, context: list[int]) -> list[int]:
        if isinstance(completion, list) and isinstance(completion[0], int):
            return context + self._in_vocabulary(completion)
        if "messages" in fields:
            return self._encode(_answered(fields, completion)).token_ids
        if isinstance(completion, list):
            raise RequestError("the completion is chat turns, so the prompt must be too")
        text = completion or ""
        if "prompt" in fields and "prompt_token_ids" not in fields:
            text = as_text("the prompt", fields["prompt"]) + text
            return self._encode(text + self._missing_eos(text)).token_ids
        ids = context or self._encode(fields).token_ids
        if completion is None or not (text := text + self._missing_eos(text)):
            return ids
        plain = replace(self._encode, tokenization_kwargs={"add_special_tokens": False})
        return ids + plain(text).token_ids

    def _missing_eos(self, text: str) -> str:
        if not self._adds_eos:
            return ""
        eos = self._processor.require_tokenizer("add_eos_token").hf.eos_token
        if not eos:
            raise RequestError("add_eos_token needs an EOS token, and this tokenizer names none")
        return "" if text.endswith(eos) else eos

    def _in_vocabulary(self, token_ids: list[int]) -> list[int]:
        if (highest := max(token_ids)) >= self._vocab_size:
            raise RequestError(
                f"the completion has token id {shown(highest)}, outside this row's vocabulary of "
                f"{self._vocab_size} tokens"
            )
        return token_ids

    def _cut(self, group: list[Continued]) -> list[Continued]:
        """On the left the prompt loses tokens, the same for each. On the right the end goes."""
        how, longest = self._how, max(len(ids) for ids, _ in group)
        if any(len(ids) <= start for ids, start in group):
            raise RequestError("there is nothing to score: the completion has no tokens")
        if (excess := longest - how.limit) <= 0:
            return group
        how.check_may_cut(f"{longest} tokens, its completion included,")
        if how.side == "right":
            group = [Continued(ids[: how.limit], start) for ids, start in group]
        else:
            tokenizer = self._processor.tokenizer
            bos = int(tokenizer is not None and group[0].token_ids[0] == tokenizer.bos_id)
            shift = 0 if self._scores_prompt else excess
            group = [
                Continued(ids[:bos] + ids[bos + excess :], start - shift) for ids, start in group
            ]
        if any(not 0 < start < len(ids) for ids, start in group):
            left = "completion" if how.side == "right" else "prompt"
            raise RequestError(f"truncation to {how.limit} tokens would leave none of the {left}")
        return group


def _shared_length(context: list[int], whole: list[int]) -> int:
    length = min(len(context), len(whole))
    if context[:length] == whole[:length]:
        return length
    return next(at for at in range(length) if context[at] != whole[at])


def _fields(prompt: Prompt) -> dict[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt": as_text("the prompt", prompt)}
    # Nothing is generated, so there is no call to enforce.
    fields = {k: v for k, v in prompt.items() if v is not None and k != "tool_choice"}
    if "prompt_token_ids" in fields:
        fields.pop("messages", None)
    if isinstance(turns := fields.get("messages"), str):
        turns = parse_json("messages", turns)
    return fields if turns is None else fields | {"messages": as_list("messages", turns)}


def _without_last_turn(fields: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    *turns, last = fields.get("messages") or [None]
    if not (turns and isinstance(last, Mapping) and last.get("role") == "assistant"):
        raise RequestError(
            "there is nothing to score: give a completion, choices, or messages that end with the "
            "assistant's answer to an earlier turn"
        )
    return fields | {"messages": turns}, [last]


def _answered(fields: dict[str, Any], completion: Any) -> dict[str, Any]:
    """The chat with the assistant's whole turn, which the template closes with its end marker."""
    turns = fields["messages"]
    options = as_dict("chat_template_kwargs", fields.get("chat_template_kwargs"))
    if options.pop("continue_final_message", False) and isinstance(completion, str):
        *turns, last = turns
        completion = [
            {**last, "content": as_text("a continued turn", last["content"]) + completion}
        ]
    elif isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    options["add_generation_prompt"] = False
    return fields | {"messages": turns + (completion or []), "chat_template_kwargs": options}
