"""How many actors a cluster gets, what each one reserves, and what it then uses.

Using and reserving differ on purpose. A CPU engine wants every core of its node, but actors that
reserve them all leave none for reading and writing, and the job hangs with no error.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from raylora.errors import ConfigError, some_of
from raylora.host import usable_cpus
from raylora.vllm_arguments import refusal, sizes_up_to

logger = logging.getLogger("raylora")

# A CPU actor reserves this share of the cores it uses, rounded down: enough to spread actors over
# large nodes, and little enough that three chained stages still leave a CPU free.
_RESERVED_SHARE = 0.25
# Beside a GPU, threads only tokenize and read adapters.
_MAX_THREADS_BESIDE_GPU = 8
_GPU_MEMORY_SHARE = 0.9
_HEAD = "node:__internal_head__"
_ACCELERATOR = "accelerator_type:"

Nodes = Mapping[str, Mapping[str, float]]


@dataclass(frozen=True)
class Placement:
    min_actors: int
    # None: as many as come to fit, while there is work for them.
    max_actors: int | None
    reserved_cpus: float
    reserved_gpus: float
    actors_per_node: int = 1
    # None: the actor's share of whichever node it starts on.
    threads: int | None = None
    nodes_to_avoid: tuple[str, ...] = ()
    # For CPU actors of no fixed number, whose reservation alone would let many share a node.
    one_per_node: bool = False
    # Of each actor's engine. They divide its threads.
    ranks: int = 1

    @property
    def reserved_memory(self) -> int | None:
        """A token amount: Ray spreads actors over nodes only if they ask for something."""
        return None if self.reserved_cpus or self.reserved_gpus else 1 << 20

    def engine_defaults(self, node: Mapping[str, float]) -> dict[str, Any]:
        """Engine arguments for an actor that has started on a node with these resources."""
        cores = min(node.get("CPU", 1), usable_cpus())
        if not self.reserved_gpus:
            threads = self.threads or max(1, int(cores / self.actors_per_node))
            return {"device": "cpu", "num_threads": max(1, threads // self.ranks)}
        share = int(cores * self.reserved_gpus / node.get("GPU", 1))
        threads = self.threads or min(share, _MAX_THREADS_BESIDE_GPU * self.ranks)
        defaults = {"device": "cuda", "num_threads": max(1, threads // self.ranks)}
        if self.reserved_gpus < 1:
            defaults["gpu_memory_utilization"] = _GPU_MEMORY_SHARE * self.reserved_gpus
        return defaults


def plan_placement(
    nodes: Nodes,
    device: str,
    actors: tuple[int, int] | None,
    num_cpus: float | None,
    num_gpus: float | None,
    resources: Mapping[str, float] | None = None,
    accelerator_type: str | None = None,
    joined: bool = False,
    ranks: int = 1,
) -> Placement:
    """`nodes` holds each live node's resources by its id. None leaves a choice to the cluster.

    `joined`: another process started this Ray, so its workers may still be on their way.
    `ranks`: the tensor_parallel_size. An engine is one actor, which reserves for all its ranks.
    """
    needs = dict(resources or {})
    if accelerator_type is not None:
        # A node has 1 of it, and an actor takes next to none.
        needs[_ACCELERATOR + accelerator_type] = 1
        num_gpus = ranks if num_gpus is None else num_gpus
    fitting = {name: node for name, node in nodes.items() if not _lacked(node, needs)}
    gpus_were_chosen = num_gpus is not None or device != "auto"
    num_gpus = _gpus_per_actor(fitting or nodes, device, num_gpus, ranks)
    threads = math.ceil(num_cpus) if num_cpus else None
    if num_gpus:
        workers = [node for node in fitting.values() if node.get("GPU", 0) >= ranks]
        sets = sum(int(node["GPU"]) // ranks for node in workers)
        fit = max(1, sets * int(ranks / num_gpus))
        low, high = actors or (fit, fit)
        reserved = _leaving_one(fitting or nodes, high, num_cpus or 0)
        placement = Placement(low, high, reserved, num_gpus, threads=threads)
    else:
        workers = [node for node in fitting.values() if node.get("CPU")]
        placement = _on_cpus(fitting, actors, num_cpus, threads)
    placement = replace(placement, ranks=ranks)

    only_a_head = joined and not (num_gpus or actors) and all(_HEAD in node for node in workers)
    if workers and not only_a_head:
        return placement
    if not fitting:
        logger.warning("%s; the job waits until such a node is added", _unmet(nodes, needs))
    elif num_gpus:
        kind = f" on a node with {some_of(needs)}" if needs else ""
        what = "GPU" if ranks == 1 else f"set of {ranks} GPUs"
        kind = kind or " on one node" * (ranks > 1)
        logger.warning(
            "this Ray cluster has no %s%s now; the job waits until one is added", what, kind
        )
    else:
        logger.warning(
            "this Ray cluster has no worker node yet; the job %s%s",
            "starts on the head node, and adds an engine for each node that joins"
            if workers
            else "waits until one is added",
            ""
            if gpus_were_chosen
            else f". It runs on CPUs: pass num_gpus={ranks} to wait for GPUs",
        )
    if actors:
        return placement
    if num_gpus or num_cpus:
        return replace(placement, max_actors=None)
    # Nothing is known of the nodes to come: on one with a single CPU, reserving it would hang.
    return replace(
        placement,
        max_actors=None,
        reserved_cpus=0,
        nodes_to_avoid=_without_cpus(nodes),
        one_per_node=True,
    )


def beside_others(placement: Placement, free: Mapping[str, float]) -> Placement:
    """For actors that stay, on a cluster where others may stay too. `free` is what they left."""
    for kind, each in (("CPU", placement.reserved_cpus), ("GPU", placement.reserved_gpus)):
        # Ray counts to four decimals.
        if round(each * placement.min_actors, 4) > round(free.get(kind, 0), 4):
            logger.warning(
                "the pool needs %g %s(s), and %g are free now; it waits for the rest",
                *(each * placement.min_actors, kind, free.get(kind, 0)),
            )
    wanted = placement.reserved_cpus * (placement.max_actors or 0)
    if not wanted or not 0 <= free.get("CPU", 0) - wanted < 1:
        return placement
    return replace(placement, reserved_cpus=int(placement.reserved_cpus * _RESERVED_SHARE))


def check_gpus(num_gpus: float | None, ranks: int) -> None:
    if num_gpus and num_gpus != ranks and (num_gpus > 1 or ranks > 1):
        takes = "one GPU" if ranks == 1 else f"{ranks} whole GPUs"
        raise refusal(
            f"num_gpus={num_gpus:g}",
            f"an engine with tensor_parallel_size={ranks} runs on {takes}; make them equal or "
            "leave num_gpus unset, and use concurrency for more engines",
        )


def _gpus_per_actor(nodes: Nodes, device: str, num_gpus: float | None, ranks: int) -> float:
    check_gpus(num_gpus, ranks)
    most = int(max((node.get("GPU", 0) for node in nodes.values()), default=0))
    wants_cuda = device.startswith("cuda")
    if num_gpus is None:
        wait = f"pass num_gpus={ranks} to wait for an autoscaler to add"
        if wants_cuda and not most:
            raise ConfigError(f"device is {device!r}, but this Ray cluster has no GPU; {wait} one")
        num_gpus = ranks if most and device != "cpu" else 0
        if num_gpus > most:
            raise refusal(
                f"tensor_parallel_size={ranks}",
                f"an engine's GPUs are on one node, and none here has more than {most}, so "
                f"{sizes_up_to(most)}; or {wait} a larger node",
            )
    if device != "auto" and wants_cuda != bool(num_gpus):
        raise ConfigError(f"device={device!r} contradicts num_gpus={num_gpus}")
    return num_gpus


def _lacked(node: Mapping[str, float], needs: Mapping[str, float]) -> list[str]:
    return [name for name, amount in needs.items() if node.get(name, 0) < amount]


def _unmet(nodes: Nodes, needs: Mapping[str, float]) -> str:
    """For needs that no node meets: those that the nearest node lacks, and what there is."""
    lacked = min((_lacked(node, needs) for node in nodes.values()), key=len)
    most: dict[str, float] = {}
    for node in nodes.values():
        for name, amount in node.items():
            if not (name.startswith("node:") or name.endswith("memory")):
                most[name] = max(amount, most.get(name, 0))

    def listed(amounts: Mapping[str, float]) -> str:
        return some_of(
            (
                name if name.startswith(_ACCELERATOR) else f"{name}={amount:g}"
                for name, amount in sorted(amounts.items())
            ),
            limit=10,
        )

    asked = listed({name: needs[name] for name in lacked})
    return f"no node of this Ray cluster has {asked} (they have: {listed(most) or 'nothing'})"


def _without_cpus(nodes: Nodes) -> tuple[str, ...]:
    """An actor that reserves nothing would fit on a head node that is meant to run nothing."""
    return tuple(name for name, node in nodes.items() if not node.get("CPU"))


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
    idle = () if reserved else _without_cpus(nodes)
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
