"""What `infer` asks of clusters that this machine is not, and how it groups a block."""

import pyarrow as pa
import pytest

from raylora import ConfigError
from raylora.pipeline import placement
from raylora.pipeline.infer import group_block


@pytest.fixture(autouse=True)
def large_machine(monkeypatch):
    monkeypatch.setattr(placement, "usable_cpus", lambda: 256)


def plan(*nodes, device="auto", actors=None, num_cpus=None, num_gpus=None, **more):
    by_id = {f"node{index}": node for index, node in enumerate(nodes)}
    sizes = actors and (actors, actors)
    return placement.plan_placement(by_id, device, sizes, num_cpus, num_gpus, **more)


@pytest.mark.parametrize("cpus", [1, 2, 3, 4, 8, 96])
@pytest.mark.parametrize("nodes", [1, 3])
@pytest.mark.parametrize("every_core_asked_for", [False, True])
def test_a_cpu_engine_uses_every_core_and_leaves_cpus_free(cpus, nodes, every_core_asked_for):
    node = {"CPU": cpus}
    chosen = plan(*[node] * nodes, num_cpus=cpus if every_core_asked_for else None)
    assert chosen.min_actors == chosen.max_actors == nodes
    assert chosen.engine_defaults(node) == {"device": "cpu", "num_threads": cpus}
    assert chosen.reserved_cpus or chosen.reserved_memory
    # Room for a task, after three chained stages; and for Ray's checkpoint actor, after one.
    assert cpus - 3 * chosen.reserved_cpus >= 1
    assert cpus - chosen.reserved_cpus >= min(cpus, 2)


def test_actors_on_one_node_share_its_cores():
    assert plan({"CPU": 16}, actors=4).engine_defaults({"CPU": 16})["num_threads"] == 4
    assert plan({"CPU": 2}, actors=5).engine_defaults({"CPU": 2})["num_threads"] == 1
    asked = plan({"CPU": 16}, actors=3, num_cpus=4)
    assert (asked.reserved_cpus, asked.engine_defaults({"CPU": 16})["num_threads"]) == (4, 4)


def test_a_head_with_no_cpus_is_avoided_and_an_empty_cluster_is_asked_to_grow():
    assert plan({}, {"CPU": 2}).nodes_to_avoid == ("node0",)
    assert plan({}, actors=3).reserved_cpus == 1


def test_more_cpus_than_the_cluster_has_are_left_to_an_autoscaler_with_a_warning(caplog):
    plan({"CPU": 4}, actors=2, num_cpus=2)
    assert not caplog.text
    assert plan({"CPU": 4}, actors=3, num_cpus=2).reserved_cpus == 2
    assert "room for 2 of 3 actor(s) with num_cpus=2" in caplog.text


@pytest.mark.parametrize(("free", "reserved"), [(8, 4), (4.5, 1), (4, 1), (3, 4)])
def test_a_pool_does_not_take_the_last_cpu_that_another_has_left(free, reserved, caplog):
    alone = plan({"CPU": 8}, actors=1, num_cpus=4)
    beside = placement.beside_others(alone, {"CPU": free})
    assert ("needs 4 CPU(s), and 3 are free now; it waits" in caplog.text) == (free == 3)
    assert (alone.reserved_cpus, beside.reserved_cpus, beside.threads) == (4, reserved, 4)


def test_one_engine_per_gpu():
    node = {"CPU": 16, "GPU": 4}
    chosen = plan({"CPU": 8}, node, node)
    assert (chosen.max_actors, chosen.reserved_gpus, chosen.reserved_cpus) == (8, 1, 0)
    assert chosen.engine_defaults(node) == {"device": "cuda", "num_threads": 4}

    halves = plan(node, num_gpus=0.5)
    assert halves.max_actors == 8
    assert halves.engine_defaults(node)["gpu_memory_utilization"] == 0.45
    assert plan(node, device="cpu").reserved_gpus == 0


def test_a_gpu_that_is_not_there(caplog):
    with pytest.raises(ConfigError, match="has no GPU; pass num_gpus=1"):
        plan({"CPU": 8}, device="cuda")
    with pytest.raises(ConfigError, match="contradicts"):
        plan({"CPU": 8, "GPU": 1}, device="cpu", num_gpus=1)
    assert plan({"CPU": 8}, num_gpus=1).reserved_gpus == 1
    assert "waits until one is added" in caplog.text


HEAD = {"node:__internal_head__": 1, "memory": 1e9}
T4 = {"CPU": 8, "GPU": 2, "accelerator_type:T4": 1}


@pytest.mark.parametrize(
    ("asked", "warning"),
    [
        ({"resources": {"typo": 1, "disk": 1}}, "has typo=1 (they have: CPU=8, GPU=2, acceler"),
        ({"resources": {"disk": 3}}, "has disk=3 (they have: CPU=8, GPU=2, accelerator_type:T4, d"),
        ({"accelerator_type": "L4"}, "has accelerator_type:L4 (they have: CPU=8, GPU=2, acceler"),
        ({"accelerator_type": "T4", "resources": {"disk": 1}}, "no node of this Ray cluster has"),
        ({"num_gpus": 1, "resources": {"disk": 1}}, "no GPU on a node with disk now"),
    ],
)
def test_what_no_node_has_is_named_and_waited_for(asked, warning, caplog):
    chosen = plan(HEAD, T4, {"CPU": 4, "disk": 2}, **asked)
    (message,) = caplog.messages
    assert warning in message and "the job waits" in message
    assert (chosen.min_actors, chosen.max_actors) == (1, None)


def test_only_nodes_that_have_what_is_asked_for_count(caplog):
    nodes = HEAD, T4, T4, {"CPU": 8, "GPU": 1}, {"CPU": 4, "disk": 2}
    assert plan(*nodes, accelerator_type="T4", joined=True).max_actors == 4
    on_disk = plan(*nodes, resources={"disk": 1}, joined=True)
    assert (on_disk.max_actors, on_disk.reserved_gpus) == (1, 0)
    assert not caplog.text


@pytest.mark.parametrize(
    ("head", "warning"), [({}, "waits until one is added"), ({"CPU": 8}, "starts on the head node")]
)
def test_before_the_workers_are_up_the_pool_is_left_to_grow(head, warning, caplog):
    chosen = plan(HEAD | head, joined=True)
    assert (chosen.max_actors, chosen.one_per_node, chosen.reserved_cpus) == (None, True, 0)
    assert chosen.nodes_to_avoid == (() if head else ("node0",))
    assert chosen.engine_defaults({"CPU": 16})["num_threads"] == 16
    assert warning in caplog.text and "pass num_gpus=1 to wait for GPUs" in caplog.text

    on_gpus = plan(HEAD | head, joined=True, num_gpus=1)
    assert (on_gpus.max_actors, on_gpus.one_per_node) == (None, False)
    assert plan(HEAD | head, joined=True, actors=3).max_actors == 3


def test_one_machine_that_is_the_whole_cluster_gets_no_warning(caplog):
    assert plan(HEAD | {"CPU": 8}).max_actors == 1
    assert plan(HEAD | {"CPU": 8}, joined=True, actors=1).max_actors == 1
    assert plan(HEAD | T4, joined=True).max_actors == 2
    assert not caplog.text


@pytest.mark.parametrize(
    "names",
    [
        pa.chunked_array([["b", None, "a"], ["b", "a", None]]),
        pa.array([2, None, 1, 2, 1, None]),
        pa.array(["b", None, "a", "b", "a", None]).dictionary_encode(),
    ],
)
def test_a_large_block_is_grouped_by_adapter_and_each_group_keeps_its_order(names):
    block = pa.table({"id": range(6), "model": names})
    assert group_block(block, 5)["id"].to_pylist() == [0, 3, 2, 4, 1, 5]
    assert group_block(block, 6) is block


@pytest.mark.parametrize("columns", [{}, {"model": pa.nulls(3)}, {"model": [["b"], ["a"], ["b"]]}])
def test_a_block_with_no_names_to_group_by_is_left_in_order(columns):
    block = pa.table({"id": range(3), **columns})
    assert group_block(block, 1).equals(block)


def test_an_engine_of_several_ranks_takes_its_gpus_on_one_node():
    nodes = [{"CPU": 48, "GPU": 4}, {"CPU": 24, "GPU": 3}, {"CPU": 8, "GPU": 1}]
    chosen = plan(*nodes, ranks=2)
    assert (chosen.min_actors, chosen.max_actors, chosen.reserved_gpus) == (3, 3, 2)
    assert chosen.engine_defaults(nodes[1]) == {"device": "cuda", "num_threads": 8}
    assert plan(*nodes, ranks=2, actors=2).max_actors == 2
    with pytest.raises(ConfigError, match=r"sizes that work are 1 to 4; or pass num_gpus=8"):
        plan(*nodes, ranks=8)
    for num_gpus in (0.5, 1, 4):
        with pytest.raises(ConfigError, match="runs on 2 whole GPUs"):
            plan(*nodes, ranks=2, num_gpus=num_gpus)


def test_a_job_that_asks_for_a_larger_node_waits_for_it(caplog):
    chosen = plan({"CPU": 8, "GPU": 1}, {"CPU": 8, "GPU": 1}, ranks=2, num_gpus=2)
    assert (chosen.reserved_gpus, chosen.max_actors) == (2, None)
    assert "no set of 2 GPUs on one node now" in caplog.text


def test_ranks_on_cpus_divide_their_engines_cores():
    assert plan({"CPU": 16}, ranks=2).engine_defaults({"CPU": 16})["num_threads"] == 8
    assert plan({"CPU": 16}, ranks=4, num_cpus=8).engine_defaults({"CPU": 16})["num_threads"] == 2
