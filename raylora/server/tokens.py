"""The routes that use an adapter's tokenizer and template, and run no step."""

import asyncio
from collections.abc import AsyncGenerator

from raylora.engine.request import Tokenized
from raylora.openai.requests import read_prompts, what_is_asked
from raylora.server.call import ServedCall
from raylora.server.protocol import Json
from raylora.values import as_list, as_options, as_switch, as_text


async def tokenize(call: ServedCall, given: Json) -> AsyncGenerator[Json, None]:
    body = what_is_asked(given)
    if not (is_chat := "messages" in body):
        as_text("body.prompt", body.get("prompt"))
    shared, (own,) = read_prompts(call.route, body, "prompt", is_chat)
    rest = as_options("body", body, ("return_token_strs",))
    spells = as_switch("body.return_token_strs", rest.get("return_token_strs", False))
    tokenized = await call.tokenized(call.prompt(shared | own), shared.get("tokenization_kwargs"))
    ids, tokenizer = tokenized.token_ids, tokenized.processor.require_tokenizer(call.route)
    yield {
        "count": len(ids),
        "max_model_len": call.llm.max_model_len,
        "tokens": ids,
        "token_strs": tokenizer.hf.convert_ids_to_tokens(ids) if spells else None,
        **_used(call, tokenized),
    }


async def detokenize(call: ServedCall, given: Json) -> AsyncGenerator[Json, None]:
    ids = as_list("body.tokens", as_options("body", given, ("model", "tokens")).get("tokens"))
    tokenized = await call.tokenized({"prompt_token_ids": ids} if ids else None)
    decode = tokenized.processor.require_tokenizer(call.route).hf.decode
    text = await asyncio.to_thread(decode, tokenized.token_ids) if ids else ""
    yield {"prompt": text, **_used(call, tokenized)}


async def check(call: ServedCall, given: Json) -> AsyncGenerator[Json, None]:
    yield _used(call, await call.tokenized())


def _used(call: ServedCall, tokenized: Tokenized) -> Json:
    return {"model": call.target.name, "lora_digest": tokenized.lora_digest}
