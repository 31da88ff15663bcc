"""`raylora verify` asks the Hub for a base's files itself, and does not take the engine's word."""

import json

from raylora.adapters.sources import AdapterSources
from raylora.reference.folder import Folder
from tests.mutants import Mutant, planted_here
from tests.support.folders import read_folder
from tests.support.hub_server import hub as hub
from tests.support.tiny import VOCAB_SIZE, make_adapter, tiny_model
from tests.support.verifying import verify

FILE = "generation_config.json"
TAKEN_AS_ABSENT = Mutant(
    "a file of the base taken as absent",
    "raylora/adapters/sources/model_files.py",
    "return sorted(paths)",
    f"return sorted(paths - {{{FILE!r}}})",
)


def test_a_file_that_the_engine_took_as_absent(hub, tmp_path):
    ends = json.dumps({"eos_token_id": list(range(VOCAB_SIZE))}).encode()
    hub.push("org/model", read_folder(tiny_model()) | {FILE: ends})
    make_adapter(tiny_model(), tmp_path / "own")
    arguments = tmp_path, "org/model", [{"model": "own", "prompt": "Hello"}], "--max-tokens", "2"

    with planted_here(TAKEN_AS_ABSENT):
        hub.intercept = lambda _, path: (503, {}, b"") if path.endswith(FILE) else None
        status, error = verify(*arguments)
        assert status == 2 and "503" in error and "Traceback" not in error
        hub.intercept = lambda *_: None
        status, found = verify(*arguments)
        assert (status, found["own"]["verdict"]) == (1, "mismatch")
        assert "went on past" in found["own"]["notes"][0]
    assert verify(*arguments)[0] == 0
    hub.intercept = lambda *_: (503, {}, b"")
    assert verify(*arguments)[0] == 0


def test_a_mirrors_bare_404_is_an_absent_file(hub, tmp_path):
    hub.is_mirror = True
    hub.push("org/model", read_folder(tiny_model()))
    own = read_folder(make_adapter(tiny_model(), tmp_path / "own"))
    hub.push("org/runs", {f"own/{name}": content for name, content in own.items()})
    assert AdapterSources().find("hf://org/runs") == [("own", "hf://org/runs/own")]
    status, found = verify(tmp_path, "org/model", [{"model": "own", "prompt": "Hello"}])
    assert (status, found["own"]["verdict"]) == (0, "ok")
    assert not Folder("org/model").has("modules.json")
