"""Tests the other ways to build and run: pip, plain CMake, and Python on RDMA."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from installed import EDITS, MAIN_JOB, run

pytestmark = [pytest.mark.full, pytest.mark.timeout(1800)]


def lend_pytorch(folder):
    """Makes an environment that sees this one's PyTorch, but not the checkout's towline.

    That works because a .pth file's folder is not searched for further .pth files.
    """
    venv.create(folder, with_pip=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    (packages / "pytorch.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


def test_a_wheel_of_the_source_archive_runs_the_main_job_and_is_typed(root, tmp_path):
    builder, user = lend_pytorch(tmp_path / "builder"), lend_pytorch(tmp_path / "user")
    run(builder / "pip", "install", "build")
    run(builder / "python", "-m", "build", "--sdist", "--outdir", tmp_path, root, cwd=tmp_path)
    run(builder / "pip", "wheel", "--no-deps", *tmp_path.glob("*.tar.gz"), cwd=tmp_path)
    run(user / "pip", "install", *tmp_path.glob("*.whl"))
    assert run(user / "python", "-c", MAIN_JOB, cwd=tmp_path).strip() == torch.__version__

    typed = "import towline; reveal_type(towline.Event().done())"
    assert re.search(
        r'type is "(builtins.)?bool"', run(user / "python", "-m", "mypy", "-c", typed, cwd=tmp_path)
    )


def test_a_git_url_builds_against_the_oldest_pytorch(root, tmp_path):
    venv.create(tmp_path / "user", with_pip=True)
    user = tmp_path / "user/bin"
    run(user / "pip", "install", "torch==2.11.*")
    run(user / "pip", "install", f"git+{root.as_uri()}")
    assert run(user / "python", "-c", MAIN_JOB, cwd=tmp_path).startswith("2.11.")
    run(user / "python", "-c", EDITS, cwd=tmp_path)
    shutil.rmtree(tmp_path / "user")  # The folder holds gigabytes, which pytest would keep.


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
        "tests/python/pool/test_pool.py::test_every_dtype_and_view_comes_back",
        "tests/python/offload/test_offload.py::test_a_model_on_meta_equals_the_resident_one",
        "tests/python/loading/test_pretrained.py::test_fused_experts_stream_with_no_copy_beyond_the_transfer",
        "tests/python/offload/test_offload.py::test_a_killed_node_leaves_the_model_detachable",
    ]
    command = ["env", "TOWLINE_TEST_BACKEND=verbs", sys.executable, "-m", "pytest", *tests]
    status = subprocess.run([root / "tests/in-guest", *command], cwd=root).returncode
    if status == 77:
        pytest.skip("cannot boot the Soft-RoCE guest")
    assert status == 0
