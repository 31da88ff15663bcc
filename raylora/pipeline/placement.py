"""How many actors a cluster gets, what each one reserves, and what it then uses.

Using and reserving differ on purpose. A CPU engine wants every core of its node, but actors that
reserve them all leave none for reading and writing, and the job hangs with no error.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from raylora.errors import ConfigError
from raylora.host import usable_cpus

logger = logging.getLogger("raylora")

# A CPU actor reserves this share of the cores it uses, rounded down: enough to spread actors over
# large nodes, and little enough that three chained stages still leave a CPU free.
_RESERVED_SHARE = 0.25
# Beside a GPU, threads only tokenize and read adapters.
_MAX_THREADS_BESIDE_GPU = 8
_GPU_MEMORY_SHARE = 0.9

Nodes = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Placement:
    min_actors: int
    max_actors: int
    reserved_cpus: float
    reserved_gpus: float
    actors_per_node: int = 1
    # None: the actor's share of whichever node it starts on.
    threads: int | None = None
    nodes_to_avoid: tuple[str, ...] = ()

    @property
    def reserved_memory(self) -> int | None:
        """A token amount: Ray spreads actors over nodes only if they ask for something."""
        return None if self.reserved_cpus or self.reserved_gpus else 1 << 20

    def engine_defaults(self, node: Mapping[str, float]) -> dict[str, Any]:
        """Engine arguments for an actor that has started on a node with these resources."""
        cores = min(node.get("CPU", 1), usable_cpus())
        if not self.reserved_gpus:
            threads = self.threads or max(1, int(cores / self.actors_per_node))
            return {"device": "cpu", "num_threads": threads}
        share = int(cores * self.reserved_gpus / node.get("GPU", 1))
        defaults = {
            "device": "cuda",
            "num_threads": self.threads or min(max(1, share), _MAX_THREADS_BESIDE_GPU),
        }
        if self.reserved_gpus < 1:
            defaults["gpu_memory_utilization"] = _GPU_MEMORY_SHARE * self.reserved_gpus
        return defaults


def plan_placement(
    nodes: Nodes,
    device: str,
    actors: tuple[int, int] | None,
    num_cpus: float | None,
    num_gpus: float | None,
) -> Placement:
    """`nodes` holds each live node's resources by its id. None leaves a choice to the cluster."""
    gpus = [node["GPU"] for node in nodes.values() if node.get("GPU")]
    wants_cuda = device.startswith("cuda")
    if num_gpus is None:
        if wants_cuda and not gpus:
            raise ConfigError(
                f"device is {device!r}, but this Ray cluster has no GPU; pass num_gpus=1 to wait "
                "for an autoscaler to add one"
            )
        num_gpus = 1 if gpus and device != "cpu" else 0
    if device != "auto" and wants_cuda != bool(num_gpus):
        raise ConfigError(f"device={device!r} contradicts num_gpus={num_gpus}")
    threads = math.ceil(num_cpus) if num_cpus else None
    if not num_gpus:
        return _on_cpus(nodes, actors, num_cpus, threads)

    if not gpus:
        logger.warning("this Ray cluster has no GPU now; the job waits until one is added")
    fit = max(1, int(sum(gpus)) * int(1 / num_gpus))
    low, high = actors or (fit, fit)
    return Placement(low, high, _leaving_one(nodes, high, num_cpus or 0), num_gpus, threads=threads)


def _on_cpus(
    nodes: Nodes, actors: tuple[int, int] | None, num_cpus: float | None, threads: int | None
) -> Placement:
    cores = [node["CPU"] for node in nodes.values() if node.get("CPU")]
    if not cores:
        # Only a reservation makes an autoscaler add a node.
        low, high = actors or (1, 1)
        return Placement(low, high, num_cpus or 1, 0, threads=threads)

    fit = max(1, sum(int(count / num_cpus) for count in cores)) if num_cpus else len(cores)
    low, high = actors or (fit, fit)
    per_node = math.ceil(high / len(cores))
    if num_cpus is None:
        reserved: float = int(min(cores) / per_node * _RESERVED_SHARE)
    else:
        reserved = _leaving_one(nodes, high, num_cpus)
    # An actor that reserves nothing would fit on a head node that is meant to run nothing.
    idle = () if reserved else tuple(name for name, node in nodes.items() if not node.get("CPU"))
    return Placement(low, high, reserved, 0, per_node, threads, idle)


def _leaving_one(nodes: Nodes, actors: int, num_cpus: float) -> float:
    """What the user asked for, or less if it fits only by leaving no whole CPU on any node."""
    if not num_cpus:
        return num_cpus
    cores = [node.get("CPU", 0) for node in nodes.values()]
    fit = sum(int(count / num_cpus) for count in cores)
    if actors > fit:
        logger.warning(
            "this Ray cluster has room for %d of %d actor(s) with num_cpus=%g. Unless an "
            "autoscaler adds nodes, the job may hang; lower num_cpus or concurrency",
            fit,
            actors,
            num_cpus,
        )
    if actors != fit or any(count % num_cpus >= 1 for count in cores):
        return num_cpus
    return int(num_cpus * _RESERVED_SHARE)
