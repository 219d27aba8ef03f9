"""Every architecture that can be built tiny gives, streamed, what its own loader gives."""

import huggingface_hub.constants
import pytest
import tiny_diffusers
import tiny_transformers
import torch
from tensors import assert_same

import towline

LIBRARIES = {
    architecture: library
    for library in (tiny_transformers, tiny_diffusers)
    for architecture in library.ARCHITECTURES
}
# These have fused experts, renames, lone and unlike blocks, edits at load, or float32 islands.
SAMPLE = {
    *("causal/llama", "causal/mixtral", "causal/gpt_neox", "causal/jamba", "causal/rwkv"),
    *("causal/zaya", "causal/mllama", "seq2seq/t5", "seq2seq/marian", "masked/bert"),
    *("masked/albert", "image-text/qwen3_vl_moe", "image-text/llava"),
    *(each for each in tiny_diffusers.ARCHITECTURES if each.endswith(("/wan", "/dit", "/flux"))),
}

# Its encoder calls each layer's `forward` itself, which runs no hooks. So the layers stay resident.
NOT_STREAMED = {"masked/squeezebert"}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def assert_same_outputs(library, model, reference):
    for got, wanted in zip(library.run(model), library.run(reference), strict=True):
        assert got.dtype == wanted.dtype
        assert torch.equal(got, wanted)


def test_the_sample_is_of_real_architectures():
    assert LIBRARIES.keys() >= SAMPLE
    assert SAMPLE & set(tiny_diffusers.ARCHITECTURES)


@pytest.mark.parametrize(
    "architecture",
    [pytest.param(each, marks=[] if each in SAMPLE else pytest.mark.full) for each in LIBRARIES],
)
def test_it_streams_as_saved(start_node, tmp_path, architecture):
    library = LIBRARIES[architecture]
    if why := library.UNBUILT.get(architecture):
        pytest.skip(f"the library cannot build it: {why}")
    kind = library.auto_class(architecture)
    library.build(architecture).save_pretrained(tmp_path)
    with towline.Pool(start_node(f"m={tmp_path}").address) as pool:
        for dtype in (torch.float32, torch.bfloat16):
            how = {"dtype" if library is tiny_transformers else "torch_dtype": dtype}
            reference = kind.from_pretrained(tmp_path, **how)
            model = towline.from_pretrained(kind, pool["m"], **how)
            assert type(model) is type(reference)
            assert_same(model.state_dict(), reference.state_dict())
            if dtype == torch.float32 or architecture not in library.NO_BF16:
                assert_same_outputs(library, model, reference)
                fetches = towline.streamer_of(model).stats()["fetches"]
                assert (fetches == 0) == (architecture in NOT_STREAMED)

        # The same record fills a model that the program built. Some tensors, such as Marian's
        # position tables, are not saved and must stay.
        own = kind.from_pretrained(tmp_path)
        expected = {name: tensor.clone() for name, tensor in own.state_dict().items()}
        unsaved = getattr(own, "_keys_to_ignore_on_save", None) or ()
        for name, parameter in own.named_parameters():
            if name not in unsaved:
                parameter.data = torch.zeros_like(parameter)
        assert_same(pool.pull("m", into=own).state_dict(), expected)
