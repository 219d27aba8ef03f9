"""Pickles that name the modules of earlier releases still load."""

import subprocess
import sys

PROGRAM = """
import pickle

def load(module, name):
    return pickle.loads(f"ctowline.{module}\\n{name}\\n.".encode())

assert load("_streamer", "no_hook")(1, 2) is None  # This is what first imports the package.
assert load("_hooks", "no_hook")(1, 2) is None

import towline

for module, names in {
    "_deferred": ["DeferredLinear", "WorkQueue"],
    "_slices": ["Fused", "Shard", "Slice", "Stacked"],
    "_pool": ["NodeInfo", "VersionInfo"],
}.items():
    for name in names:
        assert load(module, name) is getattr(towline, name)
assert load("_deferred", "DeferredConv1D").__base__.__name__ == "Conv1D"
"""


def test_the_names_in_stored_pickles_are_found():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
