"""The other ways to build and run: pip, plain CMake, and Python on RDMA."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]


def test_pip_install_builds_against_the_environments_pytorch(root, tmp_path):
    venv.create(tmp_path, with_pip=True)
    # Lends this environment's PyTorch. A .pth file's folder is not searched for further .pth files,
    # so the checkout's own towline stays out of sight.
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(tmp_path)}))
    (packages / "pytorch.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([tmp_path / "bin/pip", "install", "--quiet", root], check=True)

    script = "import torch, towline as t; print(t.__file__, t.Arena.pack(torch.ones(3)).nbytes)"
    output = subprocess.check_output(
        [tmp_path / "bin/python", "-c", script], cwd=tmp_path, text=True
    )
    assert output.split() == [str(packages / "towline/__init__.py"), "12"]
    assert subprocess.check_output([tmp_path / "bin/towline", "--version"]).startswith(
        b"towline 0."
    )


def test_plain_cmake_builds_the_example(root, tmp_path):
    subprocess.run(["cmake", "--preset", "default", "-B", tmp_path], cwd=root, check=True)
    subprocess.run(["cmake", "--build", tmp_path, "--target", "stream_module", "-j2"], check=True)
    assert b"pass 3: output equal" in subprocess.check_output([tmp_path / "bin/stream_module"])


def test_a_build_without_cuda_runs_the_rest(root, tmp_path):
    options = ["-DTOWLINE_CUDA=OFF", "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_CXX_FLAGS_RELEASE=-O0"]
    subprocess.run(["cmake", "--preset", "core", "-B", tmp_path, *options], cwd=root, check=True)
    subprocess.run(["cmake", "--build", tmp_path, "--target", "core_test", "-j2"], check=True)
    chosen = r"CudaStub|Gates|Ordering|Transfers\..*/tcp"
    subprocess.run(["ctest", "--test-dir", tmp_path, "--no-tests=error", "-R", chosen], check=True)


def test_the_pool_and_the_streamer_on_rdma(root):
    tests = [
        "tests/python/test_pool.py::test_every_dtype_and_view_comes_back",
        "tests/python/test_offload.py::test_a_model_on_meta_equals_the_resident_one",
        "tests/python/test_offload.py::test_a_killed_node_leaves_the_model_detachable",
    ]
    command = ["env", "TOWLINE_TEST_BACKEND=verbs", sys.executable, "-m", "pytest", *tests]
    status = subprocess.run([root / "tests/in-guest", *command], cwd=root).returncode
    if status == 77:
        pytest.skip("cannot boot the Soft-RoCE guest")
    assert status == 0
