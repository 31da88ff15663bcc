import pickle

import pytest

from raylora import AdapterError, ConfigError, EngineDeadError, RequestError
from raylora.errors import error_text, parse_error

CODES = {
    ConfigError: "invalid_config",
    RequestError: "invalid_request",
    AdapterError: "adapter_error",
    EngineDeadError: "engine_dead",
}


@pytest.mark.parametrize("kind", CODES)
def test_an_error_keeps_its_code_and_message_through_a_row_and_through_pickle(kind):
    error = kind("first: AdapterError: second\nthird")
    for copy in (parse_error(error_text(error)), pickle.loads(pickle.dumps(error))):
        assert (type(copy), copy.code, str(copy)) == (kind, CODES[kind], str(error))


def test_an_adapter_is_named_once_even_if_its_name_is_in_the_reason():
    error = AdapterError("a is missing").naming("a").naming("a")
    assert (str(error), error.reason) == ("adapter a: a is missing", "a is missing")
