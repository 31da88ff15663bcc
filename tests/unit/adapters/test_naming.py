import random
import time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from raylora import AdapterError, ConfigError
from raylora.adapters.naming import AdapterNames
from raylora.adapters.sources import AdapterSources
from raylora.storage.uris import parse
from tests.support.folders import CONFIG, WEIGHTS, adapter_contents, write_folder

# Names are only joined to it here; nothing is opened.
STORE = "s3://bucket/root/?endpoint_override=127.0.0.1:9&scheme=http"


@pytest.fixture
def root(tmp_path):
    write_folder(tmp_path / "root" / "alice", adapter_contents())
    write_folder(tmp_path / "root-private", adapter_contents(extra={"config.json": b"{}"}))
    return tmp_path / "root"


@pytest.mark.parametrize("cell", [None, "", float("nan"), np.float32("nan"), pd.NA, "org/base"])
def test_cells_that_mean_the_base_model(root, cell):
    assert AdapterNames("org/base", root, {"bob": "/bob"}).resolve(cell) is None
    assert AdapterNames("org/base", None, None).resolve(cell) is None


def test_modules_come_before_the_root_and_free_locations_only_without_either(root):
    both = AdapterNames("base", root, {"alice": Path("/elsewhere"), 7: "org/seven"})
    assert both.resolve("alice").lora_path == "/elsewhere"
    assert both.resolve(7.0).lora_path == both.resolve("7").lora_path == "org/seven"
    nested = both.resolve("run3/checkpoint-100/")
    assert nested.lora_path == f"{root}/run3/checkpoint-100"

    with pytest.raises(AdapterError, match="did you mean 'alice'"):
        AdapterNames("base", None, {"alice": "/a"}).resolve("alicia")
    for modules in ({}, {str(n): "/a" for n in range(1000)}):
        with pytest.raises(AdapterError, match=f"none of the {len(modules)} in lora_modules"):
            AdapterNames("base", None, modules).resolve(str(root / "alice"))

    neither = AdapterNames("base", None, None)
    assert both.configured and not neither.configured
    for location in ("/a/b", STORE, "org/repo@v1/sub"):
        assert neither.resolve(location).lora_path == location
    assert neither.resolve("s3://me:hunter2@bucket/a").lora_name == "s3://me:***@bucket/a"


@pytest.mark.parametrize(
    "cell", [7, 7.0, np.int32(7), np.uint64(7), np.float32(7), np.str_("7"), b"7", Decimal("7.00")]
)
def test_integer_tenant_ids(root, cell):
    request = AdapterNames("base", root, None).resolve(cell)
    assert (request.lora_name, request.lora_path) == ("7", f"{root}/7")


def test_tenant_zero_and_large_ids_are_kept(root):
    names = AdapterNames("base", root, None)
    for cell in (0, 0.0, -3, 2**63 + 1, float(2**53 - 1)):
        assert names.resolve(cell).lora_name == str(int(cell))


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        *((cell, "text or a whole number") for cell in (7.5, float("inf"), True, ["a"], b"\xff")),
        (float(2**53 + 1), "too large to be exact"),
        (np.float32(2**24 + 1), "too large to be exact"),
        ("x" * 5000, "the limit is 4096"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_cells_that_name_nothing(root, cell, message):
    with pytest.raises(AdapterError, match=message):
        AdapterNames("base", root, None).resolve(cell)


def test_a_row_cannot_name_anything_outside_the_root(root):
    outside = ["..", "../root-private", "alice/../../root-private", "/", str(root / "alice"), "."]
    outside += ["./alice", "a//b", "s3://other/a", "file:///a", "hf://org/repo", "..\\a", "a\0"]
    outside += ["%2e%2e/a", "..%2Fa", "%252e%252e%252fa", "%2Fa", "a%00", "a\n", "\ud800"]
    for where in (root, STORE, "hf://org/repo"):
        for name in outside:
            with pytest.raises(AdapterError, match="outside dynamic_lora_loading_path"):
                AdapterNames("base", where, None).resolve(name)


def test_any_accepted_name_is_that_very_folder_of_the_same_store():
    pieces = [*"a./%?#&=@:~ \\é", "..", "%2e", "%2f", "%25", "scheme=https"]
    rng, accepted = random.Random(0), 0
    store, hub = AdapterNames("base", STORE, None), AdapterNames("base", "hf://org/repo", None)
    for _ in range(2000):
        name = "".join(rng.choices(pieces, k=rng.randint(1, 6)))
        try:
            in_store, on_hub = (
                parse(store.resolve(name).lora_path),
                parse(hub.resolve(name).lora_path),
            )
        except AdapterError:
            continue
        accepted += 1
        assert (in_store.store, in_store.path) == (parse(STORE).store, f"root/{name.rstrip('/')}")
        assert (on_hub.repo, on_hub.revision) == ("org/repo", None)
        assert on_hub.subfolder == name.rstrip("/")
        assert ".." not in in_store.path.split("/")
    assert accepted > 1000


def test_links_may_not_leave_the_root(root):
    private = root.with_name("root-private")
    (root / "folder").symlink_to(private)
    write_folder(root / "file", {CONFIG: b"{}"})
    (root / "file" / WEIGHTS).symlink_to(private / WEIGHTS)
    write_folder(root / "module", adapter_contents(extra={"modules.json": b'[{"path": "1"}]'}))
    (root / "module" / "1").symlink_to(private)
    names = AdapterNames("base", root, None)
    for name, link in {"folder": "its folder", "file": WEIGHTS, "module": "1/config.json"}.items():
        with pytest.raises(AdapterError, match=f"{link} is a link to outside"):
            names.resolve(name)


@pytest.mark.parametrize("swapped", ["run", "run/a", f"run/a/{WEIGHTS}"])
def test_a_link_that_appears_after_a_name_was_resolved_is_noticed(root, tmp_path, swapped):
    write_folder(root / "run" / "a", adapter_contents())
    names = AdapterNames("base", root, None)
    time.sleep(0.03)  # Nothing is remembered of a folder within its clock's tick.
    assert names.resolve("run/a") == names.resolve("run/a")
    (root / swapped).symlink_to((root / swapped).rename(tmp_path / "outside"))
    with pytest.raises(AdapterError, match="link to outside"):
        names.resolve("run/a")


def test_links_within_the_root_and_unread_ones_are_fine(root, tmp_path):
    (root / "latest").symlink_to("alice")
    (root / "alice" / "wandb").symlink_to(tmp_path)
    (tmp_path / "link-to-root").symlink_to(root)
    location = AdapterNames("base", tmp_path / "link-to-root", None).resolve("latest").lora_path
    assert AdapterSources().read(location).contents == adapter_contents()


def test_a_snapshot_in_the_hubs_cache_may_link_to_its_own_blobs(tmp_path):
    for repository in ("models--org--a", "models--org--b"):
        write_folder(tmp_path / repository / "blobs", adapter_contents())
    snapshot = tmp_path / "models--org--a" / "snapshots" / "abc"
    for name, blobs in {
        "own": "../../../blobs",
        "other": "../../../../models--org--b/blobs",
    }.items():
        (snapshot / name).mkdir(parents=True)
        for file in (CONFIG, WEIGHTS):
            (snapshot / name / file).symlink_to(f"{blobs}/{file}")
    names = AdapterNames("base", snapshot, None)
    assert AdapterSources().read(names.resolve("own").lora_path).contents == adapter_contents()
    with pytest.raises(AdapterError, match="link to outside"):
        names.resolve("other")


def test_a_snapshots_blobs_may_link_on_to_those_that_the_cache_shares(tmp_path):
    repository = tmp_path / "models--org--a"
    snapshot = repository / "snapshots" / "abc"
    for folder in (repository / "blobs", snapshot / "alice", tmp_path / "plain" / "alice"):
        folder.mkdir(parents=True)
    write_folder(tmp_path / "blobs" / "0f", adapter_contents())
    for file in (CONFIG, WEIGHTS):
        (repository / "blobs" / file).symlink_to(f"../../blobs/0f/{file}")
        (snapshot / "alice" / file).symlink_to(f"../../../blobs/{file}")
        (tmp_path / "plain" / "alice" / file).symlink_to(f"../../blobs/0f/{file}")
    names = AdapterNames("base", snapshot, None)
    assert AdapterSources().read(names.resolve("alice").lora_path).contents == adapter_contents()

    write_folder(tmp_path, {"private.txt": b"private"})
    (snapshot / "alice" / "vocab.txt").symlink_to(tmp_path / "private.txt")
    for root in (snapshot, tmp_path / "plain"):
        with pytest.raises(AdapterError, match="link to outside"):
            AdapterNames("base", root, None).resolve("alice")


def test_a_float_that_pandas_wrote_is_its_tenant_unless_that_name_exists(tmp_path, monkeypatch):
    for name in ("7", "8", "8.0"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path)
    modules = {7: tmp_path / "7", 8: tmp_path / "8", "8.0": tmp_path / "8.0"}
    for settings in ((tmp_path, None), (None, modules), (tmp_path, {7: "7"}), (None, None)):
        names = AdapterNames("base", *settings)
        assert names.resolve("7.0") == names.resolve(b"7.0") == names.resolve(7)
        assert names.resolve("8.0").lora_path.endswith("8.0")
        with pytest.raises(AdapterError, match="too large to be exact"):
            names.resolve(f"{2**53}.0")
    names = AdapterNames("base", tmp_path, None)
    for other in ("07.0", "7.00", "7.5", "v7.0"):
        assert names.resolve(other).lora_name == other


def test_relative_settings_do_not_depend_on_a_later_working_folder(root, monkeypatch):
    monkeypatch.chdir(root.parent)
    names = AdapterNames("base", "root", {"bob": "root/alice"})
    monkeypatch.chdir(root / "alice")
    assert names.resolve("alice").lora_path == names.resolve("bob").lora_path == f"{root}/alice"


@pytest.mark.parametrize(
    ("root", "modules", "message"),
    [
        ("/no/such/folder", None, "not a folder on this machine"),
        ("", None, "must be a folder or a URI"),
        (["a"], None, "must be a folder or a URI"),
        ("s3://", None, "names no bucket"),
        (None, ["alice=/a"], "must be a mapping"),
        (None, {"alice": None}, "must be a folder, a URI or a Hub id"),
        (None, {"alice": "hf://a"}, "a Hub id is org/repo"),
        (None, {"base": "/a"}, "means the base model"),
        (None, {None: "/a"}, "means the base model"),
        (None, {7: "/a", "7": "/b"}, "'7' twice"),
    ],
)
def test_bad_settings(root, modules, message):
    with pytest.raises(ConfigError, match=message):
        AdapterNames("base", root, modules)
