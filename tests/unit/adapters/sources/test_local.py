import hashlib
import json
import os
import shutil
import time

import pytest

from raylora import AdapterError
from raylora.adapters import files
from raylora.adapters.sources import AdapterSources, fetch_model, folder
from raylora.adapters.sources.local import LocalFolder
from raylora.adapters.sources.source import AdapterChangedError
from raylora.storage.uris import HubPath, LocalPath, StorePath, join, parse
from tests.support.folders import CONFIG, WEIGHTS, adapter_contents, write_folder


@pytest.fixture
def sources(tmp_path):
    return AdapterSources(str(tmp_path / "cache"), None)


def test_only_the_files_that_bear_on_results_are_read(sources, tmp_path):
    modules = [{"path": path} for path in ("", "1_Pooling", "2_Dense/", "3_Normalize")]
    used = adapter_contents(
        extra={
            "tokenizer.json": b"t",
            "chat_template.jinja": b"c",
            "additional_chat_templates/tools.jinja": b"a",
            "generation_config.json": b"g",
            "modules.json": json.dumps(modules).encode(),
            "1_Pooling/config.json": b"p",
            "2_Dense/config.json": b"d",
            "2_Dense/model.safetensors": b"w",
        }
    )
    unused = ["README.md", "optimizer.pt", "training_args.bin", "modeling.py", "adapter_model.bin"]
    unused += ["adapters.safetensors", f"checkpoint-5/{CONFIG}", "2_Dense/pytorch_model.bin"]
    unused += ["2_Dense/custom.py", "4_Unlisted/config.json"]
    location = write_folder(tmp_path / "a", {**used, **dict.fromkeys(unused, b"x")})

    assert sources.read(location).contents == used
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("name", ["adapter_model.bin", "adapters.safetensors", "adapters.npz"])
def test_other_weights_files_are_read_when_they_are_all_there_is(sources, tmp_path, name):
    contents = {CONFIG: b"{}", name: b"w"}
    assert sources.read(write_folder(tmp_path / "a", contents)).contents == contents


def test_the_digest_is_of_names_and_bytes_alone(sources, tmp_path):
    location = write_folder(tmp_path / "a b", {CONFIG: b"{}", WEIGHTS: b"w"})
    copy = shutil.copytree(location, tmp_path / "copy")
    (copy / "README.md").write_text("notes")
    expected = hashlib.sha256(b"adapter_config.json\x002\0{}adapter_model.safetensors\x001\0w")

    for spelling in (location, location + "/", (tmp_path / "a b").as_uri(), str(copy)):
        assert sources.digest(spelling) == expected.hexdigest()
    (copy / "chat_template.jinja").write_text("")
    assert sources.digest(str(copy)) != expected.hexdigest()


def test_an_overwrite_of_the_same_size_and_mtime_shows_at_once(sources, tmp_path):
    location = write_folder(tmp_path / "a", adapter_contents(b"0"))
    seen = set()
    for version in range(8):
        with open(tmp_path / "a" / WEIGHTS, "r+b") as file:
            file.write(b"%d" % version)
        os.utime(tmp_path / "a" / WEIGHTS, ns=(0, 0))
        seen.add(sources.open(location).version())
    assert len(seen) == 8
    assert sources.open(location).version() in seen


def test_a_file_that_joins_or_leaves_a_known_folder_shows_at_once(sources, tmp_path):
    source = sources.open(write_folder(tmp_path / "a", adapter_contents()))
    template = tmp_path / "a" / "chat_template.jinja"
    for change in (template.touch, template.unlink):
        time.sleep(0.03)  # Nothing is remembered of a folder within its clock's tick.
        before = source.version()
        assert source.version() == before
        change()
        assert source.version() != before


@pytest.mark.parametrize(
    ("changed_s", "expected_wait_s"),
    [(90, 0), (100, 1.5), (100.25, 0), (100.495, 0.015), (5000.25, 0.02), (5000, 2)],
)
def test_a_fresh_stamp_is_trusted_only_after_its_tick(monkeypatch, changed_s, expected_wait_s):
    class Clock:
        slept = 0

        def time_ns(self):
            return 100_500_000_000

        def sleep(self, seconds):
            self.slept += seconds

    monkeypatch.setattr(folder, "time", Clock())
    folder.wait_out_tick([folder.Stamp(1, "v", round(changed_s * 1e9))])
    assert folder.time.slept == pytest.approx(expected_wait_s)


def overwrite_during_reads(monkeypatch, location, times):
    versions, read = iter(range(1, times + 1)), LocalFolder.read

    def read_then_overwrite(self, path, stamp):
        content = read(self, path, stamp)
        if path == CONFIG and (version := next(versions, None)):
            write_folder(location, dict.fromkeys((CONFIG, WEIGHTS), b"%d" % version))
        return content

    monkeypatch.setattr(LocalFolder, "read", read_then_overwrite)


def test_a_snapshot_is_never_half_old_and_half_new(sources, tmp_path, monkeypatch):
    location = write_folder(tmp_path / "a", {CONFIG: b"0", WEIGHTS: b"0"})
    overwrite_during_reads(monkeypatch, location, times=2)
    assert sources.read(location).contents == {CONFIG: b"2", WEIGHTS: b"2"}


def test_files_that_never_rest_are_an_error(sources, tmp_path, monkeypatch):
    location = write_folder(tmp_path / "a", adapter_contents())
    overwrite_during_reads(monkeypatch, location, times=99)
    with pytest.raises(AdapterChangedError, match="kept changing"):
        sources.read(location)


def test_the_fingerprint_follows_modules_json(sources, tmp_path):
    pooling = {"modules.json": b'[{"path": "1"}]', "1/config.json": b"a", "2/config.json": b"b"}
    location = write_folder(tmp_path / "a", adapter_contents(extra=pooling))
    before = sources.open(location).version()
    write_folder(location, {"1/config.json": b"c"})
    assert sources.open(location).version() != before
    write_folder(location, {"modules.json": b'[{"path": "2"}]'})
    assert set(sources.read(location).contents) == {
        CONFIG,
        WEIGHTS,
        "modules.json",
        "2/config.json",
    }


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({CONFIG: files.MAX_CONFIG_BYTES + 1}, f"{CONFIG} is too large.*limit is 4 MiB"),
        ({"modules.json": files.MAX_CONFIG_BYTES + 1}, "modules.json is too large"),
        ({"tokenizer.json": files.MAX_SIDE_FILE_BYTES + 1}, "limit is 128 MiB"),
        ({WEIGHTS: files.MAX_ADAPTER_BYTES + 1}, f"{WEIGHTS} is too large.*limit is 8 GiB"),
        ({WEIGHTS: files.MAX_ADAPTER_BYTES}, "its files are too large"),
    ],
)
def test_oversized_files_are_refused_unread(sources, tmp_path, monkeypatch, sizes, message):
    location = write_folder(tmp_path / "a", adapter_contents(extra=dict.fromkeys(sizes, b"")))
    for name, size in sizes.items():
        os.truncate(tmp_path / "a" / name, size)
    monkeypatch.setattr(LocalFolder, "read", lambda *_: pytest.fail("a file was read"))
    with pytest.raises(AdapterError, match=message):
        sources.read(location)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "the folder is empty"),
        ([CONFIG, "README.md"], "no adapter_model.safetensors.*found: README.md"),
        ([WEIGHTS], "but no adapter_config.json; copy"),
        (["checkpoint-90/x", "checkpoint-100/x"], "of checkpoints.*such as 'checkpoint-100'"),
        (["config.json", "model-00001-of-00002.safetensors"], "a full model"),
        (["lora.gguf"], "GGUF"),
        ([f"alice/{CONFIG}", "notes.txt"], "found alice/, notes.txt"),
        ([f"{n}.txt" for n in range(30)], "and 22 more"),
    ],
)
def test_a_folder_that_is_no_adapter_says_what_it_is(sources, tmp_path, names, message):
    location = write_folder(tmp_path / "a", dict.fromkeys(names, b"x"))
    with pytest.raises(AdapterError, match=message) as caught:
        sources.read(location)
    assert location in str(caught.value)


def test_unusable_locations_and_files_say_why(sources, tmp_path):
    good = write_folder(tmp_path / "good", adapter_contents())
    pipe = write_folder(tmp_path / "pipe", {CONFIG: b"{}"})
    os.mkfifo(f"{pipe}/{WEIGHTS}")
    dangling = write_folder(tmp_path / "dangling", {CONFIG: b"{}"})
    os.symlink("../gone", f"{dangling}/{WEIGHTS}")
    os.symlink("loop", tmp_path / "loop")
    reaching = adapter_contents(extra={"modules.json": b'[{"path": "../good"}]'})
    for location, message in {
        str(tmp_path / "absent"): "no such folder",
        f"{good}/{WEIGHTS}": "it is a file; name the folder",
        pipe: "not a regular file",
        dangling: "link to a file that is gone",
        write_folder(tmp_path / "reaching", reaching): "outside its folder",
        "/" + "x" * 5000: "so long a name",
        str(tmp_path / "loop"): "cannot be read",
        "a\0b": "NUL",
    }.items():
        with pytest.raises(AdapterError, match=message):
            sources.read(location)


def test_find_lists_a_root_or_the_adapter_itself(sources, tmp_path):
    root = tmp_path / "root"
    for name in ("bob", "run/checkpoint-1", "bob/checkpoint-2", ".trash/old", "../outside"):
        write_folder(root / name, adapter_contents())
    write_folder(root / "broken", {WEIGHTS: b""})
    write_folder(root / "logs", {"train.log": b""})
    for link, target in {"latest": "run/checkpoint-1", "loop": ".", "out": "../outside"}.items():
        (root / link).symlink_to(target)

    names = ["bob", "bob/checkpoint-2", "broken", "latest", "run/checkpoint-1"]
    assert sources.find(str(root)) == [(name, str(root / name)) for name in names]
    assert sources.find(f"{root}/bob/") == [
        ("bob", f"{root}/bob/"),
        ("checkpoint-2", f"{root}/bob/checkpoint-2"),
    ]
    with pytest.raises(AdapterError, match="in it or under it"):
        sources.find(str(root / "logs"))


def test_a_run_that_is_an_adapter_is_found_with_all_its_checkpoints(sources, tmp_path):
    checkpoints = [f"checkpoint-{step}" for step in range(1, 5)]
    for name in ("", *checkpoints):
        write_folder(tmp_path / "run" / name, adapter_contents())
    assert [name for name, _ in sources.find(str(tmp_path / "run"))] == ["run", *checkpoints]


def test_locations_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "adapters").mkdir()
    for text, expected in {
        "org/repo": HubPath("org/repo", None, ""),
        "org/repo/a/b/": HubPath("org/repo", None, "a/b"),
        "org/repo@v1.0/a@b": HubPath("org/repo", "v1.0", "a@b"),
        "hf://org/repo@refs/pr/3/a": HubPath("org/repo", "refs/pr/3", "a"),
        "hf://adapters/repo@team%2Fdev": HubPath("adapters/repo", "team/dev", ""),
        "adapters/typo": LocalPath(f"{tmp_path}/adapters/typo"),
        "./org/repo": LocalPath(f"{tmp_path}/org/repo"),
        "alice": LocalPath(f"{tmp_path}/alice"),
        "~/alice": LocalPath(os.path.expanduser("~/alice")),
        "file:///a%20b/": LocalPath("/a b"),
        "s3://bucket/a/1/?scheme=http": StorePath("s3://bucket/?scheme=http", "a/1"),
        join("gs://bucket/r/?x=1", "a?b#c %41"): StorePath("gs://bucket/?x=1", "r/a?b#c %41"),
        join("org/repo", "a@b"): HubPath("org/repo", None, "a@b"),
    }.items():
        assert parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("https://example.invalid/org/repo", "web addresses are not read"),
        ("hf://repo", "a Hub id is org/repo"),
        ("s3:///a", "names no bucket"),
        ("file://a/b", "needs an absolute path"),
    ],
)
def test_malformed_uris_are_refused(text, message):
    with pytest.raises(AdapterError, match=message):
        parse(text)


def test_a_local_base_model_is_not_copied(tmp_path):
    assert fetch_model(str(tmp_path)) == fetch_model(tmp_path.as_uri()) == str(tmp_path)
