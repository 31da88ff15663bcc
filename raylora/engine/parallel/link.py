"""A private socket between rank 0 and another rank."""

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from raylora.errors import RankError


class Link:
    def __init__(self, connection: Connection, on_loss: Callable[[Exception], RankError]) -> None:
        self._connection = connection
        self._on_loss = on_loss
        # Odd while a thread waits for the other side. The watchdog reads it.
        self.waits = 0

    def send(self, message: object) -> None:
        # Not `Connection.send`, under which torch would move tensors to shared memory.
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self.waiting(OSError):
            self._connection.send_bytes(data)

    def receive(self) -> Any:
        with self.waiting(OSError, EOFError):
            data = self._connection.recv_bytes()
        return pickle.loads(data)

    @contextmanager
    def waiting(self, *losses: type[Exception]) -> Iterator[None]:
        """`losses` are the errors that mean that the other side is gone."""
        self.waits += 1
        try:
            yield
        except losses as error:
            raise self._on_loss(error) from error
        finally:
            self.waits += 1
