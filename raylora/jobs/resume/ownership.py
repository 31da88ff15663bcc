"""One writer to an output at a time."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from filelock import FileLock, Timeout

from raylora.errors import ConfigError
from raylora.storage.paths import StoragePath


@contextmanager
def own(state: StoragePath, output: StoragePath) -> Iterator[Callable[[], None]]:
    """Yields a check to call before every write, which raises once the output is another run's.

    On a disk the first run holds a lock, which the kernel frees however the process ends. An
    object store has no locks, and cannot tell a dead run from a slow one, so there the newest run
    takes over. The same token covers a shared disk whose locks do not span machines.
    """
    owner, token = state / "owner", uuid.uuid4().hex.encode()

    def check() -> None:
        if owner.read() != token:
            raise ConfigError(f"another run has taken over {output}, so this one has stopped")

    with _lock(state, output):
        owner.write(token, scratch=state)
        yield check


@contextmanager
def _lock(state: StoragePath, output: StoragePath) -> Iterator[None]:
    if not state.is_local:
        yield
        return
    state.filesystem.create_dir(state.path)
    lock = FileLock((state / "lock").path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise ConfigError(f"another run is writing to {output}; wait for it, or stop it") from None
    try:
        # What a killed run was writing. Removed first, as the disk may be full.
        for entry in state.entries():
            if entry.base_name.endswith(".tmp"):
                state.filesystem.delete_file(entry.path)
        yield
    finally:
        lock.release()
