"""One engine behind uvicorn, until a signal ends it."""

import asyncio
import gc
import signal
import socket
from collections.abc import Callable
from typing import Any

import uvicorn

from raylora.errors import ConfigError
from raylora.server.app import create_app
from raylora.server.catalog import Catalog
from raylora.server.settings import ServerSettings

_BACKLOG = 2048
# Longer than the 60 s for which load balancers reuse an idle connection.
_KEEP_ALIVE_SECONDS = 75


def serve(
    settings: ServerSettings,
    host: str,
    port: int,
    on_ready: Callable[[str], object],
    **uvicorn_options: Any,
) -> None:
    """SIGTERM or SIGINT stops it listening, and it returns once all it had taken is answered."""
    catalog = Catalog(settings)
    # A port that is taken should not wait for the model to load.
    with _bound(host, port) as listener:
        from raylora.server.service import Service

        service = Service(settings)
        with service.llm:
            asyncio.run(catalog.check_modules(service))
            config = uvicorn.Config(
                create_app(settings, catalog, service),
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                lifespan="off",
                ws="none",
                **uvicorn_options,
            )
            config.load()
            server = uvicorn.Server(config)
            # A full collection of what start-up made would stall every stream.
            gc.freeze()
            # uvicorn passes a signal on after it has drained, which would kill the process.
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda *_: setattr(server, "should_exit", True))
            listener.listen(_BACKLOG)
            on_ready(_url(listener, config.is_ssl))
            server.run([listener])
            gc.unfreeze()  # Or Triton's bindings report leaks at exit.


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # Connections inherit it. Without it, a small chunk waits for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise ConfigError(f"cannot listen on {host} at port {port}: {error}") from None
    return listener


def _url(listener: socket.socket, secure: bool) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"
