"""Storage and paging, end to end through the engine."""

import gc
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from raylora import LLM, AdapterError, LoRARequest, SamplingParams
from raylora.adapters.adapter import Adapter
from raylora.adapters.sources import AdapterSources
from tests.support.folders import CONFIG, WEIGHTS, cached_bytes, read_folder, write_folder
from tests.support.parity import assert_exact
from tests.support.tiny import make_adapter, tiny_model

GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=2, ignore_eos=True)
# Long enough to fill blocks that the prefix cache could wrongly reuse.
PROMPT = "Every tenant sends this same opening, word for word, at every call."


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [make_adapter(model, root / str(seed), seed=seed) for seed in range(2)]


@pytest.fixture(scope="module")
def llm(model, tmp_path_factory):
    with LLM(model, lora_cache_dir=str(tmp_path_factory.mktemp("cache"))) as llm:
        yield llm


def generate(llm, *locations, **options):
    requests = [location and LoRARequest("tenant", 1, location) for location in locations]
    return llm.generate([PROMPT] * len(requests), GREEDY, requests, **options)


def test_prefixes_and_trailing_slashes_in_one_bucket(llm, model, adapters, bucket):
    bucket.put("a/1", read_folder(adapters[0]))
    bucket.put("a/10", read_folder(adapters[1]))
    paths = ("a/1", "a/10", "a/1/", "a/10/", "a/100")
    *outputs, missing = generate(llm, *map(bucket.uri, paths), return_exceptions=True)
    for output, adapter in zip(outputs, adapters * 2, strict=True):
        assert_exact(output, model, adapter)
        assert output.lora_digest == AdapterSources().digest(adapter)
    assert isinstance(missing, AdapterError) and "a/100" in str(missing)


@pytest.mark.parametrize("store", ["s3", "local"])
def test_an_overwrite_between_two_calls_is_used(llm, model, adapters, bucket, tmp_path, store):
    publish = (
        bucket.put if store == "s3" else lambda name, files: write_folder(tmp_path / name, files)
    )
    outputs = [generate(llm, publish("a", read_folder(each)))[0] for each in adapters * 2]
    for output, adapter in zip(outputs, adapters * 2, strict=True):
        assert_exact(output, model, adapter)
        assert output.lora_digest == AdapterSources().digest(adapter)
    assert outputs[2].num_cached_tokens > 0


def test_a_cut_upload_fails_its_rows_until_it_is_mended(llm, model, adapters, bucket):
    files = read_folder(adapters[0])
    uri = bucket.put("a", {**files, WEIGHTS: files[WEIGHTS][:-100]})
    reads = llm.stats().adapter_reads
    for _ in range(2):
        *failed, base = generate(llm, uri, uri, None, return_exceptions=True)
        assert [type(error) for error in failed] == [AdapterError] * 2
        assert_exact(base, model, None)
    assert llm.stats().adapter_reads == reads + 1
    assert_exact(generate(llm, bucket.put("a", files))[0], model, adapters[0])


def test_a_stalled_download_does_not_stop_other_rows(llm, model, adapters, bucket):
    uri = bucket.put("slow", read_folder(adapters[0]))
    stalled, resume = threading.Event(), threading.Event()

    def stall(method, path):
        if method == "GET" and path.endswith(WEIGHTS):
            stalled.set()
            resume.wait(60)

    bucket.server.intercept = stall
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(generate, llm, uri)
        try:
            assert stalled.wait(60)
            (quick,) = generate(llm, adapters[1])
            assert not slow.done()
        finally:
            resume.set()
    assert_exact(quick, model, adapters[1])
    assert_exact(slow.result()[0], model, adapters[0])


def test_a_base_model_from_a_bucket(model, adapters, bucket, tmp_path):
    with LLM(bucket.put("models/base", read_folder(model)), lora_cache_dir=str(tmp_path)) as llm:
        base, adapted = generate(llm, None, adapters[0])
    assert_exact(base, model, None)
    assert_exact(adapted, model, adapters[0])


@pytest.fixture
def no_collector():
    """Weights that only a full collection frees can stay for thousands of adapters."""
    gc.disable()
    yield
    gc.enable()


def live_adapters():
    return sum(type(each) is Adapter for each in gc.get_objects())


@pytest.mark.usefixtures("no_collector")
def test_500_adapters_used_once_level_off_in_memory_and_on_disk(model, adapters, bucket, tmp_path):
    files = read_folder(adapters[0])
    size, config = len(files[WEIGHTS]), json.loads(files[CONFIG])
    budgets = {f"lora_{tier}_bytes": 10 * size for tier in ("host", "device", "disk")}
    others, digests, levels = live_adapters(), set(), []
    with LLM(model, lora_cache_dir=str(tmp_path / "cache"), **budgets) as llm:
        for first in range(0, 500, 100):
            folders, locations = [], []
            for number in range(first, first + 100):
                scaled = json.dumps(config | {"lora_alpha": 8 + number / 50}).encode()
                own = {CONFIG: scaled, WEIGHTS: files[WEIGHTS]}
                folders.append(write_folder(tmp_path / str(number), own))
                # moto is slow, so a tenth come from it: still five times the disk budget.
                locations.append(folders[-1] if number % 10 else bucket.put(str(number), own))
            outputs = generate(llm, *locations)
            assert_exact(outputs[-1], model, folders[-1])
            digests |= {output.lora_digest for output in outputs}
            stats = llm.stats()
            levels += [stats.host_adapter_bytes, stats.device_adapter_bytes]
            levels.append(cached_bytes(tmp_path / "cache"))
        assert live_adapters() - others <= 25
        assert llm.stats().leases == 0
    assert len(digests) == 500
    assert all(5 * size < level <= 10 * size for level in levels), levels
    assert len(list(Path(tmp_path, "cache").rglob("*.zip"))) <= 10
