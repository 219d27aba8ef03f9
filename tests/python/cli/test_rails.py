"""`doctor` and `bench` on two modelled hosts with eight rails, and `bench` from GPU memory."""

import json
import re

import pytest

INFINIBAND_PORTS = [f"mlx5_{number}:1" for number in (0, 3, 4, 5, 6, 9, 10, 11)]


@pytest.fixture
def on_modelled_hosts(root, tmp_path, monkeypatch):
    """Makes each process that starts a host of one fabric."""
    monkeypatch.setenv("LD_PRELOAD", str(root / "build/dev/fabric/libibverbs.so.1"))
    monkeypatch.setenv("TOWLINE_FABRIC_HOST", "dgx")
    monkeypatch.setenv("TOWLINE_FABRIC_FILE", str(tmp_path / "fabric"))
    monkeypatch.setenv("TOWLINE_BACKEND", "verbs")
    (tmp_path / "fabric").touch()


@pytest.mark.usefixtures("on_modelled_hosts")
def test_doctor_shows_which_port_talks_to_which_and_the_class(start_node, command):
    listener = start_node("--size", "1MiB", "--traffic-class", "96", verb="bench")
    found = json.loads(command("doctor", listener.address, "--json").stdout)
    rails = [each["what"] for each in found if each["topic"] == "rail"]
    fast = [re.match(r"(\S+) to the peer's (\S+), 400 Gb/s", rail) for rail in rails]
    assert [each.groups() for each in fast if each] == [(port, port) for port in INFINIBAND_PORTS]
    assert sum("traffic class 106 here and 96 there" in rail for rail in rails) == 2


@pytest.mark.usefixtures("on_modelled_hosts")
def test_doctor_names_a_wrong_list_of_ports_once(command):
    def said(*options):
        return command("doctor", "--backend", "verbs", *options).stdout

    assert "lists mlx5_0:1 twice" in said("--nic", "mlx5_0,mlx5_0:1")
    assert "every port in 'mlx5_2' is down" in said("--nic", "mlx5_2")
    assert "mlx5_3 is not in nic" in said("--nic", "mlx5_0")
    assert len(re.findall(r"problem +settings", said("--partition-key", "ffff"))) == 1


@pytest.mark.usefixtures("on_modelled_hosts")
def test_bench_gives_each_rails_rate_and_the_total_beside_the_line_rate(start_node, command):
    listener = start_node("--size", "32MiB", verb="bench")
    read = json.loads(command("bench", listener.address, "--json").stdout)["results"]["read"]
    used = [rail for rail in read["rails"] if rail["rate"] > 0]
    assert len(read["rails"]) == 10
    assert 0 < len(used) <= 5, "only the ports of one socket are near"
    assert read["line_rate"] == sum(rail["line_rate"] for rail in used)
    total = sum(rail["rate"] for rail in used)
    assert read["bytes"] / read["most"] <= total <= read["bytes"] / read["least"]

    printed = command("bench", listener.address).stdout
    assert re.search(r"\n  mlx5_0:1 to mlx5_0:1 .* GB/s .*% of 400 Gb/s", printed)
    assert len(re.findall(r"\n  rails in use .* GB/s .*% of \d+ Gb/s", printed)) == 3


def test_bench_checks_bytes_between_gpus(root, start_node, command, monkeypatch):
    folder = root / "build/dev/simulated"
    if not (folder / "libcuda.so.1").exists():
        pytest.skip("this build has no CUDA")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    listener = start_node("--size", "2MiB", "--gpu", "all", verb="bench")
    result = command("bench", listener.address, "--backend", "tcp", "--gpu", "1,0", "--json")
    report = json.loads(result.stdout)
    assert report["results"]["write"]["bytes"] == 2 << 20
    assert re.search(
        r"GPU transfers take a pinned ring .* here, a pinned ring .* there", report["route"]
    )
    assert "--gpu takes all, or numbers" in command("bench", "--gpu", "first").stderr
    assert "cannot use cuda:99" in command("bench", "--gpu", "99").stderr
