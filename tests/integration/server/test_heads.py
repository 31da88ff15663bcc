"""Embeddings, classes, scores, ranks and token labels over HTTP."""

import pytest
import torch
from torch.nn.functional import cosine_similarity

from raylora.adapters.sources import AdapterSources
from tests.support.parity import reference
from tests.support.serving import served
from tests.support.taggers import TAGS, save_tagger, token_logits, train_tagger
from tests.support.tiny import make_adapter, tiny_model

QUERY, TEXTS = "Which is it?", ["The first one.", "A second, longer one.", "Three"]


def near(values):
    return pytest.approx(torch.as_tensor(values).flatten().tolist(), abs=1e-4)


def assert_own_and_not_the_bases(actual, expected, folder):
    actual = torch.tensor(actual).flatten().tolist()
    assert actual == near(expected(folder)) and actual != near(expected(None))


def test_an_embedder_embeds_and_scores_by_cosine(tmp_path):
    model = tiny_model("bert")
    folder = make_adapter(model, tmp_path / "a", task="embed")

    def vectors(adapter, texts=TEXTS):
        own = reference(model, adapter, "embed")
        return torch.stack([own.pool(own.tokenizer(text).input_ids) for text in texts])

    with served(model, adapters=str(tmp_path)) as server:
        # By default the client asks for base64.
        for options in ({}, {"encoding_format": "float"}):
            answer = server.openai.embeddings.create(model="a", input=TEXTS, **options)
            assert_own_and_not_the_bases([each.embedding for each in answer.data], vectors, folder)
            assert answer.lora_digest == AdapterSources().digest(folder)
        short = server.openai.embeddings.create(model="a", input=TEXTS[0], dimensions=4)
        assert len(short.data[0].embedding) == 4 and short.usage.total_tokens > 0
        scores = server.post("/score", model="a", text_1=QUERY, text_2=TEXTS)["data"]
        assert_own_and_not_the_bases(
            [each["score"] for each in scores],
            lambda adapter: cosine_similarity(vectors(adapter, [QUERY]), vectors(adapter)),
            folder,
        )
        assert "--task generate" in server.refusal("/v1/completions", 400, model="a", prompt="a")
        assert "input 1: " in server.refusal("/v1/embeddings", 400, model="a", input=["a", ""])


def test_each_adapter_classifies_or_scores_with_its_own_head(tmp_path):
    model = tiny_model("bert", num_labels=1)
    ranker = make_adapter(model, tmp_path / "ranker", task="score")
    sorter = make_adapter(model, tmp_path / "sorter", 1, "classify", num_labels=3)

    def scores(adapter):
        own = reference(model, adapter, "score")
        pairs = [own.tokenizer(QUERY, text, return_token_type_ids=True) for text in TEXTS]
        return torch.cat([own.pool(each.input_ids, each.token_type_ids) for each in pairs])

    with served(model, adapters=str(tmp_path)) as server:
        for sides in ({"text_1": QUERY, "text_2": TEXTS}, {"queries": [QUERY] * 3, "items": TEXTS}):
            data = server.post("/v1/score", model="ranker", **sides)["data"]
            assert_own_and_not_the_bases([each["score"] for each in data], scores, ranker)
        ranked = server.post("/v2/rerank", model="ranker", query=QUERY, documents=TEXTS, top_n=2)
        best = scores(ranker).argsort(descending=True)[:2].tolist()
        assert [(each["index"], each["document"]["text"]) for each in ranked["results"]] == [
            (index, TEXTS[index]) for index in best
        ]
        assert ranked["lora_digest"] == AdapterSources().digest(ranker)

        own = reference(model, sorter, "classify")
        (entry,) = server.post("/classify", model="sorter", input=QUERY)["data"]
        probs = own.pool(own.tokenizer(QUERY).input_ids)
        assert (entry["probs"], entry["label"]) == (near(probs), f"LABEL_{probs.argmax()}")
        asked = {"query": QUERY, "documents": TEXTS}
        assert "one output" in server.refusal("/rerank", 400, model="sorter", **asked)
        assert "query and documents" in server.refusal("/rerank", 400, model="ranker")
        uneven = {"text_1": TEXTS[:2], "text_2": TEXTS}
        assert "equal length" in server.refusal("/score", 400, model="ranker", **uneven)


def test_a_tagger_labels_each_token(tmp_path):
    model = save_tagger("bert", tmp_path / "base")
    trained = train_tagger(model, tmp_path / "root/a", 3)
    with served(model, adapters=str(tmp_path / "root")) as server:
        ids = server.post("/tokenize", model="a", prompt=QUERY)["tokens"]
        (entry,) = server.post("/pooling", model="a", input=QUERY, task="token_classify")["data"]
    expected = token_logits(trained, ids).softmax(-1)
    assert torch.tensor(entry["data"]).flatten().tolist() == near(expected)
    assert entry["token_labels"] == [TAGS[i] for i in expected.argmax(-1)]
