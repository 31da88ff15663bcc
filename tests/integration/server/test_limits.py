"""The key, the limits, clients that leave, the order of service, health and metrics."""

import asyncio
import random
from contextlib import ExitStack
from select import select

import openai
import pytest

from raylora import LLM, LoRARequest, SamplingParams
from raylora.openai.requests import COMPLETIONS
from tests.support.serving import Server, served
from tests.support.tiny import make_adapter, tiny_model

MODEL = {"max_position_embeddings": 30_000}
HELLO = {"model": "0", "prompt": "Hello", "max_tokens": 2}
ENDLESS = HELLO | {"max_tokens": 25_000, "ignore_eos": True}
JSON = {"content-type": "application/json"}
IN_USE = (
    *("raylora:pending_requests", "raylora:pending_bytes"),
    *("raylora:adapter_leases", "vllm:kv_cache_usage_perc"),
)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for seed in range(4):
        make_adapter(tiny_model(**MODEL), root / str(seed), seed)
    return root


@pytest.fixture(scope="module")
def server(root):
    with served(tiny_model(**MODEL), adapters=str(root), engine_kwargs={"max_loras": 2}) as server:
        yield server


@pytest.fixture
def serving(server, root):
    return lambda **settings: served("unused", server.service, adapters=str(root), **settings)


def assert_idle(server):
    for name in (*IN_USE, "vllm:num_requests_running", "vllm:num_requests_waiting"):
        server.wait_for(name, 0)


def test_every_route_that_knows_an_adapter_needs_the_key(serving):
    with serving(api_key="sesame") as locked:
        assert locked.openai.completions.create(**HELLO).lora_digest
        for key in (None, "sesam", "sesame2"):
            stranger = Server(locked.url, key)
            with pytest.raises(openai.AuthenticationError):
                stranger.openai.models.list()
            for route in (COMPLETIONS, "/tokenize", "/score", "/health/../tokenize", "/nothing"):
                stranger.refusal(route, 401, **HELLO)
            assert [stranger.http.get(at).status_code for at in ("/health", "/metrics")] == [
                200
            ] * 2


def test_a_body_past_the_limit_is_refused_whether_it_says_its_length_or_not(serving):
    with serving(max_body_bytes=1000) as small:
        assert "1,000 bytes" in small.refusal(COMPLETIONS, 413, **HELLO | {"prompt": "x" * 10**6})
        pieces = iter([b" " * 600] * 3)
        assert small.http.post(COMPLETIONS, content=pieces, headers=JSON).status_code == 413
        small.post(COMPLETIONS, **HELLO)


def test_by_default_only_data_urls_may_make_a_body_large(server):
    # `user` is passed over.
    long = "A" * (16 << 20)
    server.post(COMPLETIONS, user=f"data:image/png;base64,{long}", **HELLO)
    assert "without its data: URLs" in server.refusal(COMPLETIONS, 413, user=long, **HELLO)
    with server.begun(COMPLETIONS, declared=(96 << 20) + 1) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_pending_bodies_share_a_limit_that_one_alone_may_pass(serving):
    heavy = HELLO | {"user": "x" * 3000}
    with serving(max_pending_bytes=5000) as small:
        # What a client has only promised holds no room.
        with small.begun(COMPLETIONS, declared=10**6), ExitStack() as stack:
            small.wait_for("raylora:pending_bytes", len("{}"))
            stack.enter_context(small.begun(COMPLETIONS, **heavy | ENDLESS))
            small.wait_for("vllm:num_requests_running", 1)
            assert "5,000 bytes" in small.refusal(COMPLETIONS, 429, **heavy)
            pieces = iter([b" " * 1500] * 2)
            assert small.http.post(COMPLETIONS, content=pieces, headers=JSON).status_code == 429
            small.post(COMPLETIONS, **HELLO)
        assert_idle(small)
        small.post(COMPLETIONS, **HELLO, user="x" * 6000)


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        *((body, JSON, 400) for body in (b"", b"{", b"[]", b'{"a": "\xff"}', b"[" * 100_000)),
        (b"{}", {"content-type": "text/plain"}, 415),
    ],
    ids=range(6),
)
def test_what_is_no_json_object_gets_openais_error_shape(server, content, headers, status):
    answer = server.http.post(COMPLETIONS, content=content, headers=headers)
    assert (answer.status_code, answer.json()["error"]["type"]) == (status, "invalid_request_error")


def test_a_full_queue_refuses_until_a_client_leaves(serving):
    with serving(max_pending_requests=2) as small:
        with small.begun(COMPLETIONS, **ENDLESS), small.begun(COMPLETIONS, stream=True, **ENDLESS):
            small.wait_for("vllm:num_requests_running", 2)
            with pytest.raises(openai.RateLimitError) as refused:
                small.openai.completions.create(**HELLO)
            assert refused.value.response.headers["retry-after"] == "1"
            assert small.http.get("/health").status_code == 200
        assert_idle(small)
        small.post(COMPLETIONS, **HELLO)
        counts = [small.metric("raylora:http_requests_total", status=s) for s in ("429", "499")]
        assert counts == [[1], [2]]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_cancels_all_its_prompts(server, stream):
    (before,) = server.metric("vllm:generation_tokens_total")
    with server.begun(COMPLETIONS, stream=stream, n=2, **ENDLESS | {"prompt": ["a", "b"]}):
        server.wait_for("vllm:num_requests_running", 4)
    assert_idle(server)
    assert server.metric("vllm:generation_tokens_total")[0] - before < ENDLESS["max_tokens"]


def test_requests_are_served_in_the_order_of_their_arrival(root):
    settings = {"adapters": str(root), "engine_kwargs": {"max_num_seqs": 1}}
    with served(tiny_model(**MODEL), **settings) as server, ExitStack() as stack:
        line = []
        for waiting, name in enumerate(["0", "1", "0", "base", "1", "0"]):
            body = ENDLESS | {"model": name, "prompt": [90 - waiting], "stream": True}
            line.append(stack.enter_context(server.begun(COMPLETIONS, **body)))
            server.wait_for("vllm:num_requests_running", 1)
            server.wait_for("vllm:num_requests_waiting", waiting)
        while line:
            assert select(line, [], [], 60)[0] == line[:1]
            line.pop(0).close()


def test_many_clients_with_disconnects_and_bad_requests_get_their_own_answers(server, root):
    rng = random.Random(0)
    rows = [
        (rng.choice("0123"), rng.choices(range(3, 99), k=rng.randint(1, 40))) for _ in range(96)
    ]
    greedy = {"temperature": 0, "max_tokens": 12}
    with LLM(tiny_model(**MODEL)) as llm:
        adapters = [LoRARequest(name, 1, str(root / name)) for name, _ in rows]
        expected = llm.generate([ids for _, ids in rows], SamplingParams(**greedy), adapters)

    async def ask(create, number, name, ids):
        if number % 8 == 0:
            with pytest.raises(openai.BadRequestError):
                await create(model=name, prompt=[*ids, 10**6], stream=number % 16 == 0)
        if number % 8 == 1:
            more = {"ignore_eos": True}
            asked = create(model=name, prompt=ids, max_tokens=25_000, stream=True, extra_body=more)
            async with await asked as left:
                await anext(left)
        more = {"return_token_ids": True}
        answer = await create(
            model=name, prompt=ids, stream=number % 2 == 1, extra_body=more, **greedy
        )
        parts = [each async for each in answer] if number % 2 else [answer]
        return parts[-1].lora_digest, [i for each in parts for i in each.choices[0].token_ids]

    async def ask_all():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            create = client.completions.create
            return await asyncio.gather(*(ask(create, n, *row) for n, row in enumerate(rows)))

    assert asyncio.run(ask_all()) == [(e.lora_digest, e.outputs[0].token_ids) for e in expected]
    assert_idle(server)


def test_metrics_count_what_was_served(serving):
    with serving() as fresh:
        (before,) = fresh.metric("vllm:generation_tokens_total", model_name="base")
        fresh.post(COMPLETIONS, n=3, ignore_eos=True, **HELLO)
        fresh.chunks(COMPLETIONS, ignore_eos=True, **HELLO)
        fresh.refusal("/v1/a-tenants-name", 404)
        assert fresh.metric("vllm:generation_tokens_total") == [before + 8]
        assert fresh.metric("vllm:request_success_total", finished_reason="length") == [4]
        assert fresh.metric("vllm:e2e_request_latency_seconds_count") == [2]
        assert fresh.metric("vllm:time_to_first_token_seconds_count") == [1]
        assert fresh.metric("raylora:http_requests_total", route="other", status="404") == [1]


def test_a_dead_engine_fails_health_and_every_request(root):
    with served(tiny_model(**MODEL), adapters=str(root)) as server:
        assert server.http.get("/health").status_code == 200
        asked = {"model": "0", "prompt": "a", "max_tokens": 25_000, "stream": True}
        stream = server.openai.completions.create(**asked, extra_body={"ignore_eos": True})
        # The step after this one finds no weights.
        del server.service.llm._engine.loop.runner.model
        with pytest.raises(openai.APIError, match="the engine stopped: AttributeError"):
            list(stream)
        health = server.http.get("/health")
        assert (health.status_code, health.json()["error"]["code"]) == (503, "engine_dead")
        server.refusal(COMPLETIONS, 503, **HELLO)
        assert server.metric("raylora:engines") == [0]
