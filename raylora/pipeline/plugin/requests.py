"""The request that Ray's stages would have made of a row, where that is not the stage's own."""

from collections.abc import Callable, Collection
from typing import Any

from raylora.params import SamplingParams
from raylora.requests import Prompt
from raylora.stage.batch import Batch
from raylora.stage.rows import RowReader, RowRequest
from raylora.stage.settings import StageSettings
from raylora.values import as_dict

_ENDINGS = ("add_generation_prompt", "continue_final_message")


class RayRowReader(RowReader):
    def __init__(
        self,
        settings: StageSettings,
        takes_images: bool,
        chat_template_stage: bool,
        detokenize_stage: bool,
    ) -> None:
        super().__init__(settings, takes_images)
        self._generates = settings.task.generates
        # With no chat stage, a `messages` column is only passed through.
        self._unread = () if chat_template_stage else ("messages",)
        self._detokenize_stage = detokenize_stage

    def over(self, batch: Batch, ignore: Collection[str] = ()) -> Callable[[int], RowRequest]:
        read = super().over(batch, (*ignore, *self._unread))
        return lambda index: self._as_rays_chat(read(index))

    def _prompt(
        self, cells: dict[str, Any], index: int, template: Callable[[int], Any], has_images: bool
    ) -> Prompt:
        if _says(cells["messages"][index], cells["prompt"][index]):
            # `preprocess` has wrapped the prompt in a chat, so there is no loss to warn of.
            cells = cells | {"prompt": {index: None}}
        return super()._prompt(cells, index, template, has_images)

    def _images(
        self, found: dict[str, list[Any]], slots: list[str | None], is_chat: bool
    ) -> list[Any]:
        """`preprocess` adds to a row, so the column that it took a picture from is still there."""
        if slots and all(slots):
            return []
        name = next((name for name, images in found.items() if images), "")
        if name == "image" and is_chat and not slots:
            self._warn(
                "a row's messages have no image part, so as in Ray its 'image' is only passed "
                "through; to show it to the model, add a part or name the column 'images'"
            )
            return []
        return found.get(name, [])

    def _params(self, cell: Any) -> Any:
        if not self._generates:
            return super()._params(cell)
        values = as_dict("sampling_params", cell)
        if self._detokenize_stage:
            # `detokenize=False` leaves the text to that stage, whose work the engine does here.
            values["detokenize"] = True
        # Ray hands vLLM a null `max_tokens`, which lifts the limit.
        defaults = {"max_tokens": None} if "max_tokens" in values else None
        return SamplingParams.from_mapping(values, defaults)

    def _as_rays_chat(self, request: RowRequest) -> RowRequest:
        """Ray opens the assistant's turn after the user's, and continues any other, in every task.

        When generating, an answer still follows a tool's result or a system turn.
        """
        prompt, tokenization = request.prompt, request.tokenization_kwargs
        turns = prompt.get("messages") if isinstance(prompt, dict) else None
        last = turns[-1] if isinstance(turns, list) and turns else None
        if not (isinstance(prompt, dict) and isinstance(last, dict)):
            return request
        role, options = last.get("role"), prompt["chat_template_kwargs"] or {}
        opens = role != "assistant" if self._generates else role == "user"
        ending, other = _ENDINGS if opens else reversed(_ENDINGS)
        if not options.get(other):
            options = {ending: True, **options}
        if not self._generates:
            # Ray tokenizes the rendered chat as text. A head may read the CLS or EOS so added.
            tokenization = {"add_special_tokens": True, **(tokenization or {})}
        prompt = {**prompt, "chat_template_kwargs": options}
        return request._replace(prompt=prompt, tokenization_kwargs=tokenization)


def _says(turns: Any, text: Any) -> bool:
    if not (isinstance(turns, list) and isinstance(text, str)):
        return False
    contents = [turn.get("content") for turn in turns if isinstance(turn, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    contents += [part.get("text") for part in parts if isinstance(part, dict)]
    return any(isinstance(content, str) and text in content for content in contents)
