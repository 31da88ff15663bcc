"""The routes of an engine that pools."""

from collections.abc import AsyncGenerator
from typing import Any

from raylora.engine import pooled
from raylora.engine.pooling_methods import check_pooling_task
from raylora.errors import RequestError
from raylora.openai import answers, pooling
from raylora.openai.live_rows import common_row
from raylora.openai.requests import Columns, read_body, take_tokenization, what_is_asked
from raylora.params import PoolingParams
from raylora.server.call import ServedCall
from raylora.server.protocol import Json
from raylora.values import as_text


async def embed(call: ServedCall, given: Json) -> AsyncGenerator[Json, None]:
    columns, outputs = await _pool(call, what_is_asked(given))
    rows = [
        {**columns, **common_row(output), "embeddings": output.outputs.data.tolist()}
        for output in outputs
    ]
    whole = answers.answer(rows, call.key, call.created, call.target.name)
    yield call.heading("embd", outputs[0]) | whole


async def classify(call: ServedCall, given: Json) -> AsyncGenerator[Json, None]:
    _, outputs = await _pool(call, what_is_asked(given))
    classes = pooling.classified([*map(pooled.as_classification, outputs)])
    yield call.heading("classify", outputs[0]) | classes


async def pool(call: ServedCall, given: Json) -> AsyncGenerator[Json, None]:
    body = what_is_asked(given)
    if "task" in body:
        check_pooling_task(call.task, as_text("body.task", body.pop("task")))
    columns, outputs = await _pool(call, body)
    yield call.heading("pool", outputs[0]) | pooling.pooled(outputs, columns["encoding_format"])


async def score(call: ServedCall, given: Json) -> AsyncGenerator[Json, None]:
    body = what_is_asked(given)
    first, second = pooling.take_sides(call.route, body)
    ranking = pooling.take_ranking(body) if call.route == pooling.RERANK else None
    options = take_tokenization(body)
    del body["model"]
    params, pairs = PoolingParams.from_mapping(body), pooled.pairs_of(first, second)
    compare = _cosines if call.task.head == "embedding" else _cross_encoded
    outputs = await compare(call, pairs, params, options)
    if ranking is None:
        yield call.heading("score", outputs[0]) | pooling.scored(outputs)
    else:
        yield call.heading("rerank", outputs[0]) | pooling.reranked(outputs, second, ranking)


async def _pool(call: ServedCall, body: Columns) -> tuple[Columns, list[Any]]:
    if call.task.scores_pairs:
        raise RequestError(f"this server scores pairs; for {call.route}, use --task classify")
    columns, rows = read_body(call.route, body, False)
    params = PoolingParams.from_mapping(rows[0]["pooling_params"])
    options = rows[0].get("tokenization_kwargs")
    outputs = await call.compute([*map(call.prompt, rows)], params, options)
    return columns | {"url": call.route}, outputs


async def _cross_encoded(
    call: ServedCall, pairs: list[Any], params: PoolingParams, options: Columns
) -> list[Any]:
    if template := (call.settings.chat_template_kwargs or {}).get("chat_template"):
        pairs = [pooled.as_chat(pair, template) for pair in pairs]
        options = {"add_special_tokens": True} | options
    return [*map(pooled.as_score, await call.compute(pairs, params, options))]


async def _cosines(
    call: ServedCall, pairs: list[Any], params: PoolingParams, options: Columns
) -> list[Any]:
    texts = list(dict.fromkeys(text for pair in pairs for text in pair))
    embedded = dict(zip(texts, await call.compute(texts, params, options), strict=True))
    adapters = [call.target.lora_request] * len(pairs)
    return pooled.similarities(
        lambda wanted, _: [embedded[text] for text in wanted], pairs, adapters, None, False
    )
