"""Installs the manylinux wheel in a clean Debian, in a container, and with each PyTorch."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from debian_root import DebianRoot
from guides import blocks_of
from installed import EDITS, MAIN_JOB, run
from launching import COMMAND

import towline

pytestmark = [pytest.mark.full, pytest.mark.timeout(5400)]

ROOT = Path(__file__).parents[2]
RELEASES = re.search(r"^releases=\((.*)\)", (ROOT / "manylinux/build").read_text(), re.M)[1].split()

# The provider is missing, as the host's own would be for the wheel's OpenSSL.
FIPS_ONLY = """
openssl_conf = start
[start]
alg_section = algorithms
[algorithms]
default_properties = fips=yes
"""


@pytest.fixture(scope="module")
def wheel():
    if "TOWLINE_TEST_WHEEL" in os.environ:
        return Path(os.environ["TOWLINE_TEST_WHEEL"]).resolve()
    if not shutil.which("micromamba"):
        pytest.skip("the wheel's build needs micromamba")
    environment = {**os.environ, "WHEEL_PYTHON": sysconfig.get_python_version()}
    subprocess.run([ROOT / "dev", "wheel"], env=environment, check=True)
    [built] = ROOT.glob("dist/towline-*.whl")
    return built


@pytest.fixture
def debian(wheel, tmp_path):
    if "-cp311-" not in wheel.name:
        pytest.skip("Debian 12 has Python 3.11, and the wheel is for another")
    if os.geteuid() != 0:
        pytest.skip("debootstrap needs root")
    yield DebianRoot(tmp_path / "debian")
    shutil.rmtree(tmp_path / "debian")  # The folder holds gigabytes, which pytest would keep.


def test_the_readmes_first_example_runs_in_a_clean_debian(wheel, debian):
    debian.run("apt-get install --yes --no-install-recommends ca-certificates python3-venv")
    debian.run("python3 -m venv /usr/local && pip install --no-cache-dir --no-compile torch")
    packages = debian.run("dpkg-query --show --showformat='${Package}\n'").split()
    assert [
        name for name in packages if re.fullmatch(r".*-dev|gcc|g\+\+|cpp|libhwloc.*", name)
    ] == []

    [(_, install), (_, example), *_] = blocks_of((ROOT / "README.md").read_text())
    (debian.folder / "dist").mkdir()
    shutil.copy(wheel, debian.folder / "dist")
    (debian.folder / "example.py").write_text(example)
    assert "Building" not in debian.run(install.removeprefix("./dev wheel\n"))
    assert "assistant\nA towline is a" in debian.run("python example.py")


def test_the_dockerfiles_node_keeps_a_version_through_a_stop(wheel, debian, tmp_path):
    (tmp_path / "dist").mkdir()
    shutil.copy(wheel, tmp_path / "dist")
    entry_point = debian.build((ROOT / "Dockerfile").read_text(), tmp_path)
    assert "torch" not in debian.run("pip list")
    towline.save({"w": torch.arange(1000.0)}, debian.folder / "w.safetensors")
    (debian.folder / "run/secrets").mkdir()
    (debian.folder / "run/secrets/towline-token").write_text("a secret\n")
    shutil.copy(shutil.which("busybox"), debian.folder / "usr/local/bin")

    def with_a_node(script):
        """Runs the node as a container's first process, and then the script in that container."""
        isolation = ["--net", "--pid", "--fork", "--kill-child"]
        arguments = [*entry_point, "--advertise", "127.0.0.1"]
        with debian.start(*arguments, isolation=isolation, stdout=subprocess.PIPE) as container:
            try:
                assert container.stdout.readline().startswith("listening on ")
                node = Path(f"/proc/{container.pid}/task/{container.pid}/children").read_text()
                inside = ["nsenter", "--all", "--root", "--wd", "--target", node.strip()]
                run(*inside, "/usr/local/bin/busybox", "ip", "link", "set", "lo", "up")
                run(*inside, "/bin/sh", "-ec", script, env=debian.environment)
                os.kill(int(node), signal.SIGTERM)
                assert container.wait(60) == 0
            finally:
                container.kill()

    with_a_node("towline push w /w.safetensors")
    with_a_node("towline pull w --output /tmp/back.safetensors")
    assert torch.equal(
        towline.load(debian.folder / "tmp/back.safetensors")["w"], torch.arange(1000.0)
    )


@pytest.mark.parametrize("release", RELEASES)
def test_it_serves_each_pytorch(wheel, release, tmp_path):
    venv.create(tmp_path / "user", with_pip=True)
    user = tmp_path / "user/bin"
    run(user / "pip", "install", "--no-cache-dir", "--no-compile", f"torch=={release}.*", wheel)
    assert run(user / "python", "-c", MAIN_JOB, cwd=tmp_path).startswith(f"{release}.")
    run(user / "python", "-c", EDITS, cwd=tmp_path)
    shutil.rmtree(tmp_path / "user")


@pytest.fixture
def users_command(wheel, tmp_path, monkeypatch):
    """Installs the command as `pip install --user` does, and returns its path."""
    monkeypatch.setenv("PYTHONUSERBASE", str(tmp_path))
    options = ["--user", "--break-system-packages", "--no-deps"]
    run(sys._base_executable, "-m", "pip", "install", *options, wheel)
    return tmp_path / "bin/towline"


def test_the_command_ignores_the_hosts_openssl_configuration(users_command, node, tmp_path):
    (tmp_path / "openssl.cnf").write_text(FIPS_ONLY)
    environment = {**os.environ, "OPENSSL_CONF": str(tmp_path / "openssl.cnf")}
    listing = ["ls", "--json", "--pool", node.address]
    assert run(users_command, *listing, env=environment).strip() == "[]"
    # The checkout's command uses the host's OpenSSL, so it shows that this file does harm.
    assert subprocess.run([COMMAND, *listing], env=environment).returncode == 1


def test_its_programs_have_every_backend_and_borrow_nothing_by_accident(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    extensions = sorted(tmp_path.glob("towline/_for_torch_*/_core.*.so"))
    assert [path.parent.name.rpartition("_")[2] for path in extensions] == RELEASES
    for program in [*extensions, tmp_path / "_towline_command/towline"]:
        contents = program.read_bytes()
        for library in ("cuda.so.1", "ibverbs.so.1", "ucp.so.0", "fabric.so.1"):
            assert f"lib{library}".encode() in contents, (program, library)
        assert b"libnccl.so.2" in contents or program not in extensions
        assert b"pthread_cond_clockwait" in contents
        assert str(ROOT).encode() not in contents
        # A function of the standard library with no version would come from PyTorch's own copy.
        undefined = run("nm", "--dynamic", "--undefined-only", program).split()
        assert [each for each in undefined if re.fullmatch(r"_Z(NK?)?St[^@]*", each)] == []
        [searched] = re.findall(r"R(?:UN)?PATH.*\[(.*)]", run("readelf", "--dynamic", program))
        assert re.fullmatch(r"\$ORIGIN/[./]*towline\.libs", searched)
