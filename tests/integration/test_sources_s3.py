import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from raylora import AdapterError, ConfigError
from raylora.adapters import files
from raylora.adapters.naming import AdapterNames
from raylora.adapters.sources import AdapterSources, fetch_model
from raylora.storage import stores
from raylora.storage.paths import StoragePath
from tests.support.folders import CONFIG, WEIGHTS, adapter_contents, read_folder, write_folder


@pytest.fixture
def sources(tmp_path):
    return AdapterSources(str(tmp_path / "cache"), None)


def on_weights_download(bucket, action):
    def intercept(method, path):
        return action() if method == "GET" and path.endswith(".safetensors") else None

    bucket.server.intercept = intercept


@pytest.mark.parametrize("root", ["", "a", "a/"])
def test_names_that_share_a_prefix_get_their_own_files(sources, bucket, root):
    tenants = ["1", "10", "1/nested", "x y?z#é+%41"]
    for tenant in tenants:
        bucket.put(f"{root.rstrip('/')}/{tenant}", adapter_contents(tenant.encode()))
    names = AdapterNames("base", bucket.uri(root), None)

    for cell, tenant in [*zip(tenants, tenants, strict=True), ("1/", "1"), (10.0, "10")]:
        contents = sources.read(names.resolve(cell).lora_path).contents
        assert contents == adapter_contents(tenant.encode())
    found = sources.find(bucket.uri(root))
    assert found == [(tenant, names.resolve(tenant).lora_path) for tenant in sorted(tenants)]


def test_the_digest_is_that_of_the_same_folder_on_disk(sources, bucket, tmp_path):
    modules = b'[{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Normalize"}]'
    extra = {"modules.json": modules, "1_Pooling/config.json": b"{}", "merges.txt": b""}
    contents = adapter_contents(extra={**extra, "optimizer.pt": b"state"})
    bucket.put("a", contents)
    assert sources.digest(bucket.uri("a/")) == sources.digest(
        write_folder(tmp_path / "a", contents)
    )
    assert bucket.downloads("optimizer.pt") == 0


def test_overwrites_of_one_size_within_a_second_are_each_seen(sources, bucket):
    for version in (b"1", b"2", b"3", b"1"):
        assert sources.read(bucket.put("a", adapter_contents(version))).contents[WEIGHTS] == version


def test_an_overwrite_during_a_download_is_neither_served_nor_cached(sources, bucket, tmp_path):
    new = {CONFIG: b"new", WEIGHTS: b"new"}
    uri = bucket.put("a", {CONFIG: b"old", WEIGHTS: b"old"})
    pending = [new]
    on_weights_download(bucket, lambda: pending and bucket.put("a", pending.pop()) and None)
    assert sources.read(uri).contents == new
    assert len(list(tmp_path.rglob("*.zip"))) == 1


def test_the_processes_of_a_machine_share_one_download(sources, bucket, tmp_path):
    uri = bucket.put("a", adapter_contents())
    script = (
        "import sys; from raylora.adapters.sources import AdapterSources;"
        "print(AdapterSources(sys.argv[1], None).digest(sys.argv[2]))"
    )
    command = [sys.executable, "-c", script, str(tmp_path / "cache"), uri]
    with ThreadPoolExecutor() as pool:
        others = [pool.submit(subprocess.check_output, command, text=True) for _ in range(2)]
        digests = {other.result().strip() for other in others}
    assert digests == {sources.digest(uri)}
    assert bucket.downloads(WEIGHTS) == 1


def test_passing_faults_are_retried_and_lasting_ones_reported(sources, bucket, monkeypatch):
    monkeypatch.setattr(stores, "S3_ATTEMPTS", 2)
    fault = (503, "SlowDown")
    faults = [fault]
    on_weights_download(bucket, lambda: faults.pop() if faults else None)
    assert sources.read(bucket.put("a", adapter_contents())).contents == adapter_contents()
    assert not faults

    on_weights_download(bucket, lambda: fault)
    with pytest.raises(AdapterError, match=r"unreachable or busy.*GetObject"):
        sources.read(bucket.put("b", adapter_contents()))
    assert bucket.downloads(WEIGHTS) == 4


def test_anonymous_access_signs_nothing(sources, bucket, tmp_path):
    contents = adapter_contents(extra={"config.json": b"{}"})
    bucket.put("a/alice", contents, public=True)
    root = bucket.uri("a").replace("s3://", "s3://anonymous@")
    bucket.server.authorizations.clear()
    location = AdapterNames("base", root, None).resolve("alice").lora_path
    assert sources.read(location).contents == contents
    assert (StoragePath.parse(location) / CONFIG).read() == contents[CONFIG]
    assert read_folder(fetch_model(location, str(tmp_path)))["config.json"] == b"{}"
    assert set(bucket.server.authorizations) == {None}


def test_a_float_that_pandas_wrote_is_its_tenant_unless_a_folder_has_that_name(sources, bucket):
    for name in ("7", "8", "8.0", "elsewhere"):
        bucket.put(f"a/{name}", adapter_contents(name.encode()))
    names = AdapterNames("base", bucket.uri("a"), {9: bucket.uri("a/elsewhere")})
    for cell, weights in {"7.0": b"7", "8.0": b"8.0", "9.0": b"elsewhere"}.items():
        assert sources.read(names.resolve(cell).lora_path).contents[WEIGHTS] == weights
    with pytest.raises(AdapterError, match="no such folder"):
        sources.read(names.resolve("10.0").lora_path)


def test_denied_access_is_not_retried_and_shows_no_secret(sources, bucket):
    uri = bucket.put("a", adapter_contents()).replace("s3://", "s3://me:hunter2@")
    assert "hunter2" not in sources.read(uri).location
    on_weights_download(bucket, lambda: (403, "AccessDenied"))
    bucket.put("a", adapter_contents(bytes(500)))
    with pytest.raises(AdapterError, match="access was denied") as caught:
        sources.read(uri)
    assert "hunter2" not in str(caught.value)
    assert bucket.downloads(WEIGHTS) == 2


def test_what_is_missing_or_oversized_says_so_with_no_download(sources, bucket):
    bucket.put("a/10", adapter_contents())
    bucket.put("run/checkpoint-5", adapter_contents())
    bucket.put("big", adapter_contents(extra={CONFIG: bytes(files.MAX_CONFIG_BYTES + 1)}))
    for uri, message in {
        bucket.uri("a/1"): "no such folder",
        bucket.uri("a").replace(bucket.name, "absent"): "no such folder",
        bucket.uri(f"a/10/{WEIGHTS}"): "it is a file",
        bucket.uri("run"): "folder of checkpoints",
        bucket.uri("big"): "the limit is 4 MiB",
        bucket.uri("a/10") + "&colour=red": "pyarrow cannot open it.*colour",
        "nonesuch://bucket/a": "pyarrow cannot open it",
    }.items():
        with pytest.raises(AdapterError, match=message):
            sources.read(uri)
    assert bucket.downloads(CONFIG) == bucket.downloads(WEIGHTS) == 0


def test_a_base_model_is_copied_once_per_version(bucket, tmp_path):
    used = {
        "config.json": b"{}",
        "model.safetensors": b"1",
        "tokenizer.model": b"",
        "modules.json": b'[{"path": "1_Pooling"}, {"path": "2_Normalize"}]',
        "1_Pooling/config.json": b"{}",
    }
    unused = dict.fromkeys(["pytorch_model.bin", "optimizer.pt", "onnx/config.json"], b"x")
    uri = bucket.put("model", {**used, **unused})
    described = read_folder(fetch_model(uri, str(tmp_path), weights=False))
    assert described.keys() == used.keys() - {"model.safetensors"}
    with ThreadPoolExecutor() as pool:
        (first,) = set(pool.map(fetch_model, [uri] * 3, [str(tmp_path)] * 3))
    assert bucket.downloads("model.safetensors") == 1

    bucket.put("model", {"model.safetensors": b"2"})
    assert read_folder(fetch_model(uri, str(tmp_path))) == {**used, "model.safetensors": b"2"}
    assert read_folder(first) == used


def test_a_base_model_that_cannot_be_copied_leaves_nothing(bucket, tmp_path):
    with pytest.raises(ConfigError, match=r"no config\.json"):
        fetch_model(bucket.put("a", adapter_contents()), str(tmp_path))
    on_weights_download(bucket, lambda: (403, "AccessDenied"))
    with pytest.raises(ConfigError, match=r"base model s3://.*access was denied"):
        fetch_model(
            bucket.put("m", {"config.json": b"{}", "model.safetensors": bytes(500)}), str(tmp_path)
        )
    assert not list(tmp_path.rglob("config.json"))
