"""Tests what `cmake --install` gives, and what the extension exports."""

import re
import subprocess
from pathlib import Path

import pytest
import torch
from launching import run_script

import towline

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    subprocess.run(["cmake", "--install", ROOT / "build/dev", "--prefix", folder / "a"], check=True)
    return (folder / "a").rename(folder / "moved")


def configure(source, build, *options):
    command = ["cmake", "-G", "Ninja", "-S", source, "-B", build, *options]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("layer", ["transport", "engine"])
def test_an_outside_project_builds_against_it(prefix, tmp_path, layer):
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DLAYER={layer}"]
    options += [f"-DCMAKE_DISABLE_FIND_PACKAGE_{each}=ON" for each in ("Boost", "nlohmann_json")]
    if layer == "engine":
        options.append(f"-DLibTorch_ROOT={Path(torch.__file__).parent}")
    configure(ROOT / "tests/outside", tmp_path, *options).check_returncode()
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    assert subprocess.check_output([tmp_path / "outside"]) == b"1000 bytes landed\n"
    assert ("libtorch" in (tmp_path / "build.ninja").read_text()) == (layer == "engine")


def test_another_libtorch_is_refused(prefix, tmp_path):
    fake = tmp_path / "libtorch"
    for name in [
        "include/torch/csrc/api/include/torch/version.h",
        "lib/libc10.so",
        "lib/libtorch_cpu.so",
        "share/cmake/Torch/TorchConfigVersion.cmake",
    ]:
        (fake / name).parent.mkdir(parents=True, exist_ok=True)
        (fake / name).write_text('set(PACKAGE_VERSION "9.1.0")')
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", "-DLAYER=engine", f"-DLibTorch_ROOT={fake}"]
    result = configure(ROOT / "tests/outside", tmp_path / "build", *options)
    assert result.returncode != 0
    assert "There is no towline::engine: it was built for LibTorch 2." in " ".join(
        result.stderr.split()
    )


def test_the_headers_are_the_references_and_need_no_others(prefix):
    folder = prefix / "include/towline"
    installed = {str(path.relative_to(folder)) for path in folder.rglob("*.hpp")}
    reference = (ROOT / "docs/cpp.md").read_text()
    assert installed == set(
        re.findall(r"`((?:common|storage|transport|engine)/\S+\.hpp)`", reference)
    )
    for header in installed:
        for included in re.findall(r"#include <(.*)>", (folder / header).read_text()):
            if included.startswith("towline/"):
                assert included.removeprefix("towline/") in installed, header
            else:
                assert re.fullmatch(r"\w+|(ATen|c10|torch|sys)/.*|unistd.h", included), header


def test_the_command_is_installed(prefix):
    version = subprocess.check_output([prefix / "bin/towline", "--version"], text=True)
    assert version == f"towline {towline.__version__}\n"


def test_the_extension_exports_only_its_entry():
    listed = subprocess.check_output(["nm", "-D", "--defined-only", towline._core.__file__])
    assert listed.split()[2::3] == [b"PyInit__core"]


def test_missing_system_libraries_are_named_in_one_line(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{each}=ON" for each in ("OpenSSL", "CLI11")]
    result = configure(ROOT, tmp_path, "-DHWLOC_LIBRARY=OFF", *hidden)
    assert result.returncode != 0
    advice = "apt-get install libssl-dev libcli11-dev libhwloc-dev"
    assert f"Towline needs OpenSSL, CLI11, hwloc. On Debian or Ubuntu: {advice}\n" in result.stderr


def test_another_pytorch_is_refused_in_one_line():
    script = """
        import torch
        torch.__version__ = "9.1.0"
        try:
            import towline
        except ImportError as error:
            print(error)
    """
    [line] = run_script(script).stdout.splitlines()
    assert re.match(
        r"towline was built for PyTorch 2.*, but 9.1.0 is installed .*pip install", line
    )
