import socket
import sys

import pytest


@pytest.fixture(autouse=True)
def no_ray_or_server(monkeypatch):
    """Tests that need either belong in tests/integration."""

    def refuse(*_, **__):
        pytest.fail("a unit test may start no server")

    monkeypatch.setattr(socket.socket, "listen", refuse)
    yield
    assert "ray" not in sys.modules or not sys.modules["ray"].is_initialized()
