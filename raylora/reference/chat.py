"""A row's messages as transformers renders them, and what the rendering leaves out."""

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any

from raylora.reference.parts import is_image

_MARK = "raylora-mark"


class Chat:
    def __init__(
        self,
        tokenizer: Any,
        messages: list[dict[str, Any]],
        options: Mapping[str, Any],
        generating: bool,
    ) -> None:
        self._tokenizer = tokenizer
        opens_turn = generating and not options.get("continue_final_message")
        self._roles = [message["role"] for message in messages]
        self.turns = [_plain(message) for message in messages]
        template = tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        self.options = {"add_generation_prompt": opens_turn, **options, "chat_template": template}
        if "'developer'" not in template and '"developer"' not in template:
            for turn in self.turns:
                turn["role"] = "system" if turn["role"] == "developer" else turn["role"]
        self._in_parts = False
        if not self._writes_text():  # A multimodal model's template may read only lists of parts.
            self._in_parts = True
            self._in_parts = self._writes_text()
        self.text = self._render(self.turns, self.options)

    def token_ids(self) -> list[int]:
        return self._tokenizer.apply_chat_template(
            self._shaped(self.turns), return_dict=False, **self.options
        )

    def left_out(self) -> Iterator[str]:
        """The parts of the row that can be changed without changing the prompt."""
        for index, role in enumerate(self._roles):
            turn = self.turns[index]
            # Many formats have no place for text beside tool calls. The calls are that turn.
            if calls := copy.deepcopy(turn.get("tool_calls")):
                for call in calls:
                    call.get("function", call)["name"] = _MARK
                if self._ignores(index, tool_calls=calls):
                    yield f"messages[{index}].tool_calls"
            elif turn["content"] and self._ignores(index, content=_MARK):
                yield f"messages[{index}] ({role})"
        for name in ("tools", "documents"):
            if self.options.get(name) and self._same(self.turns, self.options | {name: None}):
                yield name

    def _ignores(self, index: int, **changes: Any) -> bool:
        turns = [turn | changes if at == index else turn for at, turn in enumerate(self.turns)]
        return self._same(turns, self.options)

    def _same(self, turns: list[dict[str, Any]], options: Mapping[str, Any]) -> bool:
        try:
            return self._render(turns, options) == self.text
        except Exception:  # A template that objects to the change has read it.
            return False

    def _render(self, turns: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        return self._tokenizer.apply_chat_template(self._shaped(turns), tokenize=False, **options)

    def _writes_text(self) -> bool:
        probe = [{"role": "user", "content": _MARK}]
        try:
            return _MARK in self._render(probe, {"chat_template": self.options["chat_template"]})
        except Exception:
            return False

    def _shaped(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if not self._in_parts:
            return turns
        return [
            turn | {"content": [{"type": "text", "text": turn["content"]}]}
            if isinstance(turn["content"], str)
            else turn
            for turn in turns
        ]


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """From OpenAI's format to the one that text templates are written for."""
    turn = copy.deepcopy(message)
    turn.setdefault("content", "")
    if isinstance(parts := turn["content"], list) and not any(map(is_image, parts)):
        turn["content"] = "\n".join(p if isinstance(p, str) else p["text"] for p in parts)
    for call in turn.get("tool_calls", ()):
        function = call.get("function", {})
        if isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    return turn
