import pytest
import torch

import towline


@pytest.fixture(scope="session")
def group():
    with towline.Group.from_torch(timeout=120) as everyone:
        yield everyone


@pytest.fixture(autouse=True)
def same_numbers_and_no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield
