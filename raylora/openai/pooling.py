"""The requests and answers that vLLM adds for heads: classify, score, rerank and pooling."""

from typing import Any, NamedTuple

from raylora.errors import RequestError
from raylora.openai.answers import Row, encoded, usage
from raylora.openai.requests import MAX_INPUTS, Columns
from raylora.values import as_list, as_text, as_whole

CLASSIFY, POOLING, SCORE, RERANK = "/classify", "/pooling", "/score", "/rerank"
# The names that vLLM has had for a score request's two sides.
_SIDES = (
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
)


class Ranking(NamedTuple):
    """What a rerank request wants done with its scores."""

    top_n: int
    returns_documents: bool


def take_sides(url: str, body: Columns) -> tuple[list[str], list[str]]:
    """Takes the texts to be paired out of `body`."""
    choices = (("query", "documents"),) if url == RERANK else _SIDES
    names = next((names for names in choices if body.keys() >= {*names}), None)
    if names is None:
        raise RequestError(f"the body needs {', or '.join(map(' and '.join, choices))}")
    if url == RERANK:
        as_text("body.query", body["query"])
    first, second = (_texts(f"body.{name}", body.pop(name)) for name in names)
    if len(first) not in (1, len(second)):
        raise RequestError(
            f"body.{names[0]} has {len(first)} texts and body.{names[1]} has {len(second)}; give "
            "one text against any number, or two lists of equal length"
        )
    return first, second


def take_ranking(body: Columns) -> Ranking:
    top_n = as_whole("body.top_n", body.pop("top_n", 0), 0)
    return Ranking(top_n, body.pop("return_documents", True) is not False)


def _texts(name: str, given: Any) -> list[str]:
    items = as_list(name, given, MAX_INPUTS) if isinstance(given, list) else [given]
    if not items:
        raise RequestError(f"{name} is empty")
    # Cohere's first client sends a document as an object.
    plain = (each["text"] if _is_document(each) else each for each in items)
    return [as_text(f"each entry of {name}", text) for text in plain]


def _is_document(item: Any) -> bool:
    return isinstance(item, dict) and item.keys() == {"text"}


def classified(outputs: list[Any]) -> Row:
    data = [
        {"label": each.label, "probs": each.probs, "num_classes": each.num_classes}
        for each in (output.outputs for output in outputs)
    ]
    return _listing(data, outputs)


def pooled(outputs: list[Any], encoding_format: str) -> Row:
    data = []
    for each in (output.outputs for output in outputs):
        entry = {"object": "pooling", "data": encoded(each.data.tolist(), encoding_format)}
        if each.token_labels is not None:
            entry |= {"token_labels": each.token_labels, "token_offsets": each.token_offsets}
        data.append(entry)
    return _listing(data, outputs)


def scored(outputs: list[Any]) -> Row:
    return _listing([{"object": "score", "score": each.outputs.score} for each in outputs], outputs)


def reranked(outputs: list[Any], documents: list[str], ranking: Ranking) -> Row:
    results: list[Row] = [
        {"index": index, "relevance_score": output.outputs.score}
        | ({"document": {"text": text}} if ranking.returns_documents else {})
        for index, (output, text) in enumerate(zip(outputs, documents, strict=True))
    ]
    results.sort(key=lambda result: -result["relevance_score"])
    return {"results": results[: ranking.top_n or None], "usage": _usage(outputs)}


def _listing(entries: list[Row], outputs: list[Any]) -> Row:
    data = [{"index": index, **entry} for index, entry in enumerate(entries)]
    return {"object": "list", "data": data, "usage": _usage(outputs)}


def _usage(outputs: list[Any]) -> Row:
    return usage(sum(len(output.prompt_token_ids) for output in outputs))
