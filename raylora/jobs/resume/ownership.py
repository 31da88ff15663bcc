"""One writer to an output at a time."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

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

    with _lock(state, output) if state.is_local else nullcontext():
        # What a killed run was writing. Removed first, as the disk may be full.
        for entry in state.entries() if state.is_local else ():
            if entry.base_name.endswith(".tmp"):
                state.filesystem.delete_file(entry.path)
        owner.write(token, scratch=state)
        yield check


def _lock(state: StoragePath, output: StoragePath) -> AbstractContextManager[object]:
    state.filesystem.create_dir(state.path)
    try:
        return FileLock((state / "lock").path).acquire(blocking=False)
    except Timeout:
        raise ConfigError(f"another run is writing to {output}; wait for it, or stop it") from None
