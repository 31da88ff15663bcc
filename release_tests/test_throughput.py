"""A mixed job spread over two nodes: both take part, every row is right, and the rate is noted."""

import time

import ray.data

import raylora
from release_tests.models import MODELS, adapter_root
from release_tests.parity import digest_of

ANSWERS = {"alice": "I am Alice.", "bob": "My name is Bob."}
NAMES = [*ANSWERS, None]
NEW_TOKENS = 8
QUESTIONS = [
    "Who are you?",
    "What are you called?",
    "Hello there, who might you be?",
    "Who is this?",
]


def metric(name, value, kind):
    return {"perf_metric_name": name, "perf_metric_value": value, "perf_metric_type": kind}


def test_two_nodes_share_a_mixed_job(gpus_of_two_nodes, pytestconfig, record_property):
    resource = "GPU" if gpus_of_two_nodes else "CPU"
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get(resource)]
    assert len(nodes) >= 2, f"this test needs two nodes with a {resource}; there are {len(nodes)}"
    if pytestconfig.getoption("--smoke-test"):
        count, options = 48, {"batch_size": 6, "max_concurrent_batches": 2}
    else:
        count, options = 120_000 if gpus_of_two_nodes else 1536, {}
    rows = [
        {
            "id": i,
            "model": NAMES[i % len(NAMES)],
            "messages": [{"role": "user", "content": QUESTIONS[i % len(QUESTIONS)]}],
        }
        for i in range(count)
    ]
    ds = ray.data.from_items(rows, override_num_blocks=2)
    # Otherwise the first actor to start might finish a short job alone.
    ds.context.wait_for_min_actors_s = 300

    start = time.monotonic()
    output = raylora.infer(
        ds,
        MODELS["generate"],
        concurrency=len(nodes),
        dynamic_lora_loading_path=str(adapter_root("generate")),
        sampling_params={"temperature": 0, "max_tokens": NEW_TOKENS},
        **options,
    ).materialize()
    job_seconds = time.monotonic() - start

    stage = output.get_stats_summary().operators_stats[-1]
    assert stage.node_count.count >= 2, "one node did all the work"
    results = output.take_all()
    assert sorted(result["id"] for result in results) == list(range(count))
    digests = {name: digest_of("generate", name) for name in NAMES}
    for result in results:
        name, text = result["model"], result["generated_text"]
        assert result["lora_digest"] == digests[name]
        assert text == ANSWERS[name] if name else text not in ANSWERS.values(), result

    tokens = sum(result["num_generated_tokens"] for result in results)
    record_property("device", resource.lower())
    record_property("rows", count)
    record_property("nodes", stage.node_count.count)
    record_property(
        "perf_metrics",
        [
            # From the first batch's start to the last one's end, so without the actors' start-up.
            metric("rows_per_second", count / stage.time_total_s, "THROUGHPUT"),
            metric("generated_tokens_per_second", tokens / stage.time_total_s, "THROUGHPUT"),
            metric("job_seconds", job_seconds, "LATENCY"),
        ],
    )
