"""The local Ray is checked by looking at its processes, never by watching it call out."""

import ipaddress
import os
from pathlib import Path

import psutil
import pytest
import ray

from raylora.errors import ConfigError
from raylora.local_only import keep_local
from raylora.pipeline.local_ray import local_ray, loopback_environment
from tests.support.ray_cluster import one_node


def _is_loopback(address):
    ip = ipaddress.ip_address(address)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


class Probe:
    def __init__(self, stored):
        pass

    def environment(self):
        return dict(os.environ)


def test_local_ray_stays_on_loopback_and_workers_keep_the_real_home(monkeypatch, capfd):
    # Nothing listens there. A Ray that obeyed the variable would fail to start.
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    others = set(psutil.Process().children(recursive=True))
    before = dict(os.environ)

    with one_node(num_cpus=1):
        # Restartable and built from a stored object, as Ray Data's actors are.
        actor = ray.remote(max_restarts=1)(Probe).remote(ray.put(None))
        worker = ray.get(actor.environment.remote())
        processes = set(psutil.Process().children(recursive=True)) - others
        (dashboard,) = (p for p in processes if "dashboard/dashboard.py" in " ".join(p.cmdline()))
        dashboard_home = Path(dashboard.environ()["HOME"])
        listening = [
            connection.laddr.ip
            for process in processes
            for connection in process.net_connections()
            if connection.status == psutil.CONN_LISTEN
        ]

        assert dashboard_home != Path.home()
        assert (dashboard_home / "ray_bootstrap_config.yaml").read_text().strip() == "{}"
        assert dashboard.environ()["RAY_USAGE_STATS_ENABLED"] == "0"
        assert worker["HOME"] == before["HOME"]
        assert worker["RAY_AUTH_TOKEN"]
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
        assert listening and all(map(_is_loopback, listening))
        with pytest.raises(ConfigError, match="already connected"), local_ray():
            pass

    assert capfd.readouterr() == ("", "")
    assert not dashboard.is_running()
    assert not dashboard_home.exists()
    assert dict(os.environ) == before


def test_loopback_environment_moves_the_home_but_not_the_caches(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)

    with loopback_environment():
        assert (Path.home() / "ray_bootstrap_config.yaml").exists()
        assert os.environ["XDG_CACHE_HOME"] == str(tmp_path / ".cache")
        assert os.environ["RAY_TMPDIR"] == str(Path.home())

    assert Path.home() == tmp_path
    assert not list(tmp_path.iterdir())


def test_keep_local_leaves_what_the_user_set(monkeypatch):
    monkeypatch.setattr(os, "environ", {"AWS_EC2_METADATA_DISABLED": "false"})
    keep_local()
    assert os.environ["AWS_EC2_METADATA_DISABLED"] == "false"
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
