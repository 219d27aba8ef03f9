"""Tests shared VAE decodes, on ranks that torchrun starts."""

import os
import re

import pytest
from launching import torchrun
from PIL import Image


@pytest.mark.timeout(700)
@pytest.mark.parametrize("subject", ["vae", "rules", "families"])
def test_on_four_ranks(root, subject):
    tests = root / f"tests/python/vae/{subject}_on_ranks.py"
    printed = torchrun("-m", "pytest", "-qx", "-p", "no:cacheprovider", tests, ranks=4, timeout=600)
    assert len(re.findall(r"\d+ passed(?:, \d+ warnings?)? in", printed)) == 4, printed


def run_example(root, folder, *arguments):
    """Runs the example, and returns what it printed and each mode's error."""
    example, picture = root / "examples/decode_vae.py", folder / "vae.png"
    printed = torchrun(example, "--output", picture, *arguments, ranks=2, timeout=600)
    with Image.open(picture) as drawn:
        assert drawn.size == (900, 650)
    found = re.findall(r"(\w+): relative error (\S+)", printed)
    return printed, {mode: float(error) for mode, error in found}


def test_the_example_says_when_its_weights_are_random(root, tmp_path):
    printed, errors = run_example(root, tmp_path, "--model", tmp_path, "--size", "160")
    assert "2 ranks, random weights" in printed
    assert errors["exact"] < 1e-4 < min(errors["tile"], errors["patch"])


@pytest.mark.full
@pytest.mark.timeout(700)
def test_the_example_with_stable_diffusions_vae(root, tmp_path):
    printed, errors = run_example(root, tmp_path, "--size", "288")
    if "random weights" in printed and "TOWLINE_TEST_STRICT" not in os.environ:
        pytest.skip("cannot download the VAE")
    assert "2 ranks, stabilityai/sd-vae-ft-mse" in printed
    assert errors["exact"] < 1e-4
    assert max(errors.values()) < 0.1


def test_the_video_example(root, tmp_path):
    arguments = "--model", tmp_path, "--size", "64", "--frames", "5", "--output", tmp_path / "a.png"
    printed = torchrun(root / "examples/decode_video.py", *arguments, ranks=2, timeout=600)
    assert "2 ranks, random weights" in printed
    errors = re.findall(r"(?:en|de)code: exact, .* relative error (\S+)", printed)
    assert len(errors) == 2
    assert max(map(float, errors)) < 1e-4
    with Image.open(tmp_path / "a.png") as drawn:
        assert drawn.size == (1000, 650)


@pytest.mark.full
def test_the_benchmark_runs(root):
    arguments = "--whole", "8", "--tiled", "8", "--video", "32", "--frames", "5", "--samples", "1"
    printed = torchrun(root / "bench/vae.py", *arguments, ranks=2)
    errors = dict(re.findall(r"^\| `(\w+)` \|.* (\S+) \|$", printed, re.MULTILINE))
    assert float(errors["exact"]) < 1e-4
    assert errors["tile"] == "0"
