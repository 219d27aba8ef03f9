"""Installs the manylinux wheel in a clean Debian, in a container, and with each PyTorch."""

import os
import re
import shutil
import signal
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from debian_root import DebianRoot
from guides import blocks_of
from installed import EDITS, MAIN_JOB, run

import towline

pytestmark = [pytest.mark.full, pytest.mark.timeout(5400)]

ROOT = Path(__file__).parents[2]
RELEASES = re.search(r"^releases=\((.*)\)", (ROOT / "manylinux/build").read_text(), re.M)[1].split()


@pytest.fixture(scope="module")
def wheel():
    if "TOWLINE_TEST_WHEEL" in os.environ:
        return Path(os.environ["TOWLINE_TEST_WHEEL"]).resolve()
    if not shutil.which("micromamba"):
        pytest.skip("the wheel's build needs micromamba")
    subprocess.run([ROOT / "dev", "wheel"], check=True)
    [built] = ROOT.glob(f"dist/towline-{towline.__version__}-cp311-*.whl")
    return built


@pytest.fixture
def debian(tmp_path):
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


def test_the_command_runs_from_a_users_own_site(wheel, tmp_path):
    environment = {**os.environ, "PYTHONUSERBASE": str(tmp_path)}
    options = ["--user", "--break-system-packages", "--no-deps"]
    run(sys._base_executable, "-m", "pip", "install", *options, wheel, env=environment)
    printed = run(tmp_path / "bin/towline", "--version", env=environment)
    assert printed == f"towline {towline.__version__}\n"


def test_its_programs_have_every_backend_and_borrow_nothing_by_accident(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)
    extensions = sorted(tmp_path.glob("towline/_for_torch_*/_core.*.so"))
    assert [path.parent.name.rpartition("_")[2] for path in extensions] == RELEASES
    for program in [*extensions, tmp_path / "_towline_command/towline"]:
        contents = program.read_bytes()
        for library in ("cuda.so.1", "ibverbs.so.1", "ucp.so.0", "fabric.so.1"):
            assert f"lib{library}".encode() in contents, (program, library)
        assert b"libnccl.so.2" in contents or program not in extensions
        assert str(ROOT).encode() not in contents
        # A function of the standard library with no version would come from PyTorch's own copy.
        undefined = run("nm", "--dynamic", "--undefined-only", program).split()
        assert [each for each in undefined if re.fullmatch(r"_Z(NK?)?St[^@]*", each)] == []
        [searched] = re.findall(r"R(?:UN)?PATH.*\[(.*)]", run("readelf", "--dynamic", program))
        assert re.fullmatch(r"\$ORIGIN/[./]*towline\.libs", searched)
