import os
import subprocess
import sys

import pytest


def test_the_backend_on_ray(root):
    script = """if True:
        import sys, pytest, setting
        if not setting.is_isolated():
            sys.exit(f"it needs a network namespace: {setting.isolate()}")
        tests = "tests/python/integrations/transferqueue_on_ray.py"
        sys.exit(pytest.main(["-p", "no:cacheprovider", tests]))
    """
    path = f"{root}/bench:{root}/tests/python/support"
    environment = {**os.environ, "PYTHONPATH": path, "RAY_USAGE_STATS_ENABLED": "0"}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=root, env=environment, capture_output=True, text=True
    )
    if "needs a network namespace" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0, result.stdout + result.stderr
