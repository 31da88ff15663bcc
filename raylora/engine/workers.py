"""All of an engine that has a thread or a tensor. Sleeping closes it, and waking makes another."""

from dataclasses import dataclass, fields, replace
from itertools import takewhile

from raylora.adapters.cache.host import HostCache
from raylora.engine.images import Images
from raylora.engine.intake import Intake
from raylora.engine.loop import EngineLoop
from raylora.outputs import EngineStats

# The rest is the state at one moment.
_TOTALS = [*takewhile("max_num_batched_tokens".__ne__, (each.name for each in fields(EngineStats)))]
_TOTALS += ["images_encoded"]


@dataclass(eq=False)
class Workers:
    loop: EngineLoop
    intake: Intake
    adapters: HostCache
    images: Images
    # What those before these did.
    earlier: EngineStats | None = None

    def stats(self) -> EngineStats:
        reads, held = self.adapters.reads, self.adapters.bytes
        now = replace(self.loop.stats(), adapter_reads=reads, host_adapter_bytes=held)
        now = replace(now, images_encoded=self.images.encoded)
        if self.earlier is None:
            return now
        return replace(now, **{n: getattr(now, n) + getattr(self.earlier, n) for n in _TOTALS})

    def close(self) -> None:
        """From any thread, any number of times. No call may still wait for them."""
        self.loop.close()
        self.adapters.close()
        self.intake.close()
        self.images.close()


def totals(stats: EngineStats) -> EngineStats:
    return EngineStats(**{name: getattr(stats, name) for name in _TOTALS})
