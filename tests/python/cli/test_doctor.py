import json
import resource
import subprocess

import pytest
from launching import COMMAND, free_ports


def by_topic(printed):
    found = {}
    for finding in json.loads(printed):
        found.setdefault(finding["topic"], []).append(finding)
    return found


def problems(printed):
    return {
        each["topic"]: each["what"] for each in json.loads(printed) if each["verdict"] == "problem"
    }


def test_it_shows_each_topic_and_never_the_token(command):
    secret = {"TOWLINE_TOKEN": "open-sesame", "TOWLINE_PEER_TIMEOUT": "2.5"}
    result = command("doctor", "--streams", 3, "--json", **secret)
    assert (result.returncode, result.stderr) == (0, "")
    found = by_topic(result.stdout)
    assert {"token", "RDMA", "locked memory", "huge pages", "ptrace", "GPUDirect"} <= set(found)
    assert found["settings"][0]["what"] == "peer_timeout=2.5, streams=3"
    assert found["backend"][0]["what"].startswith("on this host: shm, 3 streams")
    assert found["backend"][1]["what"].startswith("to other hosts: ")
    assert "sesame" not in result.stdout + command("doctor", **secret).stdout


def test_it_tries_the_path_to_a_peer(node, command):
    found = by_topic(command("doctor", node.address, "--backend", "tcp", "--json").stdout)
    assert f"{node.address} has the token" in found["peer"][0]["what"]
    assert found["route"][0]["what"].startswith("tcp, ")

    [closed] = free_ports(1)
    for address, token, cause in [
        (node.address, "wrong", "give both sides the same TOWLINE_TOKEN"),
        (f"127.0.0.1:{closed}", "test", "is anything listening there?"),
    ]:
        result = command("doctor", address, "--json", TOWLINE_TOKEN=token)
        assert (result.returncode, result.stderr) == (1, "towline: found 1 problem\n")
        assert cause in problems(result.stdout)["peer"]


def test_it_goes_on_after_a_problem(command, tmp_path):
    (tmp_path / "towline").mkdir()
    (tmp_path / "towline/token").write_text("secret")
    (tmp_path / "towline/token").chmod(0o644)
    broken = {"TOWLINE_TOKEN": "", "XDG_CONFIG_HOME": str(tmp_path), "TOWLINE_STREAMS": "many"}
    found = problems(command("doctor", "--json", **broken).stdout)
    assert "TOWLINE_STREAMS: 'many' is not a whole number" in found["settings"]
    assert "chmod 600" in found["token"]
    result = command("doctor", "--json", "--backend", "verbs", "--nic", "nonesuch")
    assert "the backend verbs cannot work" in problems(result.stdout)["backend"]


def test_it_says_how_to_mend_ptrace_and_few_descriptors(root):
    printed = subprocess.check_output(
        [root / "build/dev/bin/no_ptrace", COMMAND, "doctor", "--json"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256)),
    )
    found = by_topic(printed)
    assert found["ptrace"][0]["what"].startswith("denied")
    assert "ptrace" in found["ptrace"][0]["mend"].lower()
    assert "since ptrace is denied" in found["backend"][0]["what"]
    assert found["open files"][0]["mend"].startswith("ulimit -n")


def test_on_rdma_it_shows_gids_and_a_plain_users_limit(root):
    script = """
        "$0" doctor --json
        ulimit -l 8192
        cp "$0" /tmp/towline
        setpriv --reuid 65534 /tmp/towline doctor --json
    """
    command = ["env", "TOWLINE_TOKEN=test", "bash", "-c", script, COMMAND]
    result = subprocess.run([root / "tests/in-guest", *command], capture_output=True, text=True)
    if result.returncode == 77:
        pytest.skip("cannot boot the Soft-RoCE guest")
    as_root, as_user = [line for line in result.stdout.splitlines() if line.startswith("[{")]
    found = by_topic(as_root)
    assert problems(as_root) == {}
    assert [each["what"][:21] for each in found["RDMA"]] == [
        "rxe0 port 1 is active",
        "rxe1 port 1 is active",
    ]
    assert (
        sum("RoCE v2, 10." in each["what"] and "chosen" in each["what"] for each in found["GID"])
        == 2
    )
    assert found["backend"][1]["what"] == "to other hosts: verbs"

    assert problems(as_user)["locked memory"].startswith("8.0 MiB")
    assert by_topic(as_user)["locked memory"][0]["mend"].startswith("ulimit -l")
    assert problems(as_user)["backend"].startswith("to other hosts: tcp (not verbs: the locked")
