"""What a `model` cell means where adapters have been loaded from memory, as in an `EnginePool`."""

import pyarrow as pa
import pytest

from raylora import AdapterError, LoRARequest
from raylora.stage.batch import Batch
from raylora.stage.rows import RowReader
from raylora.stage.settings import StageSettings

LOADED = {name: LoRARequest(name, 1, f"live://{name}") for name in ("policy", "7")}


def adapter_of(cell, **arguments):
    reader = RowReader(StageSettings("base", **arguments)).with_adapters(LOADED)
    return reader.over(Batch(pa.table({"model": [cell], "prompt": ["a"]})))(0).lora_request


def test_a_loaded_name_comes_first_and_every_other_cell_means_what_it_did():
    modules = {"policy": "org/policy", "other": "org/other"}
    assert adapter_of("policy", lora_modules=modules) is LOADED["policy"]
    assert adapter_of("other", lora_modules=modules).lora_path == "org/other"
    assert adapter_of("org/repo").lora_path == "org/repo"
    assert adapter_of(7.0) is LOADED["7"]
    assert adapter_of(None, default_adapter="policy") is LOADED["policy"]
    assert adapter_of(None) is None and adapter_of("base", default_adapter="policy") is None


def test_a_mistyped_name_is_an_error_that_gives_the_nearest():
    with pytest.raises(AdapterError, match="unknown adapter 'polcy'; did you mean 'policy'"):
        adapter_of("polcy")
