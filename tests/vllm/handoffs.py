"""What the tests of the connector under vLLM's scheduler have in common."""

import pytest
from instance import Instance
from vllm.v1.engine import FinishReason

PROMPT = list(range(100, 175))
# The prompt's last token is always run again, and two of the three new ones are fed back.
DECODED = 3
RECOMPUTED = len(PROMPT) + 2


@pytest.fixture
def start(folder):
    started = []

    def start(role, **options):
        started.append(Instance(folder, f"kv_{role}", **options))
        return started[-1]

    yield start
    for instance in started:
        instance.close()


@pytest.fixture(params=["fail", "recompute"])
def policy(request):
    return request.param


def assert_policy_applied(decode, policy):
    assert decode.failed_loads == {"d"}
    outcome = decode.finished["d"].finish_reason, decode.computed["d"]
    expected = {"fail": (FinishReason.ERROR, 0), "recompute": (FinishReason.LENGTH, RECOMPUTED)}
    assert outcome == expected[policy]
