"""Makes tensors to test with, and compares them bit for bit."""

import torch

QUANTISED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
DTYPES = sorted(
    {v for v in vars(torch).values() if isinstance(v, torch.dtype)} - QUANTISED, key=str
)


def random(dtype, *shape):
    """Returns a tensor of random bits, which works for dtypes that have no arithmetic."""
    *outer, last = shape
    top = 2 if dtype == torch.bool else 256
    return torch.randint(top, (*outer, last * dtype.itemsize), dtype=torch.uint8).view(dtype)


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    if tensor.itemsize == 16:
        return torch.view_as_real(tensor).view(torch.int64)
    return tensor.view(
        {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.itemsize]
    )


def assert_same(actual, expected):
    assert set(actual) == set(expected)
    for name, tensor in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(bits(actual[name]).cpu(), bits(tensor).cpu()), name


def awkward(device="cpu"):
    """Returns one of each kind of view that packing must get right."""
    with torch.device(device):
        return _awkward()


def _awkward():
    base = torch.randn(6, 8)
    wide = torch.randn(5, 40)
    return {
        "plain": base,
        "tied": base,
        "transposed": base.t(),
        "row": base[2],
        "half": random(torch.bfloat16, 3, 5),
        "left": wide[:, :3],
        "right": wide[:, 30:33],
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 4),
        "expanded": torch.randn(3).expand(50, 3),
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.randn(4, dtype=torch.complex64).conj(),
        "windows": torch.arange(10.0).unfold(0, 4, 2),
        "mask": torch.rand(9) > 0.5,
    }
