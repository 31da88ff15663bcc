"""One request being served, and the steps that every route takes with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from raylora.engine.llm import AsyncLLM
from raylora.engine.request import Tokenized, TokenizeParams
from raylora.errors import AdapterError, RequestError
from raylora.openai.answers import ADAPTER_CHANGED, Row, weights_used
from raylora.openai.live_rows import common_row
from raylora.openai.requests import Columns
from raylora.requests import IMAGE_SETTINGS_COLUMN, TOOL_COLUMNS, Prompt
from raylora.server.protocol import ApiError, Target
from raylora.server.settings import ServerSettings
from raylora.tasks import Task
from raylora.values import as_dict, as_text


@dataclass(slots=True)
class ServedCall:
    llm: AsyncLLM
    task: Task
    settings: ServerSettings
    route: str
    target: Target
    key: str
    created: int

    def prompt(self, row: Columns) -> Prompt:
        """A row of `read_body` as the engine takes it."""
        if "tokenized_prompt" in row:
            return {"prompt_token_ids": row["tokenized_prompt"]}
        if "messages" not in row:
            return as_text("each prompt", row["prompt"])
        # They decide how much memory and time an image takes, which all clients share.
        if IMAGE_SETTINGS_COLUMN in row:
            raise RequestError(
                "a request cannot set mm_processor_kwargs; start the server with "
                "--mm-processor-kwargs, or save the image processor's settings with the adapter"
            )
        own = as_dict("body.chat_template_kwargs", row.get("chat_template_kwargs"))
        own = {name: value for name, value in own.items() if value is not None}
        if "chat_template" in own and not self.settings.trust_request_chat_template:
            raise RequestError(
                "a request may bring its own chat_template only to a server that was started "
                "with --trust-request-chat-template"
            )
        variables = {**(self.settings.chat_template_kwargs or {}), **own}
        tools = {name: row[name] for name in TOOL_COLUMNS if name in row}
        return {"messages": row["messages"], "chat_template_kwargs": variables, **tools}

    async def compute(self, prompts: Sequence[Prompt], params: Any, options: Any) -> list[Any]:
        """An output for each prompt, all from one version of the adapter."""
        rows = [(prompt, params, self.target.lora_request, options) for prompt in prompts]
        outputs, _ = await self.llm.compute_each(rows, past_errors=False)
        for index, output in enumerate(outputs):
            if isinstance(output, RequestError) and len(outputs) > 1:
                raise RequestError(f"input {index}: {output}")
            if isinstance(output, BaseException):
                raise output
        if len({output.lora_digest for output in outputs}) > 1:
            raise ApiError(409, AdapterError.code, ADAPTER_CHANGED, "model")
        return outputs

    async def tokenized(self, prompt: Prompt | None = None, options: Any = None) -> Tokenized:
        """With no prompt, it only gets the adapter's tokenizer and digest."""
        prompt = {"prompt_token_ids": [0]} if prompt is None else prompt
        (tokenized,) = await self.compute([prompt], TokenizeParams(), options)
        return tokenized

    def heading(self, prefix: str, output: Any) -> Row:
        used = weights_used(common_row(output), self.target.name)
        return {"id": f"{prefix}-{self.key}", "created": self.created, **used}
