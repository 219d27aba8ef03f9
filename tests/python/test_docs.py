"""The README's code runs, the links lead somewhere, and the references are whole."""

import inspect
import re
from pathlib import Path

import diffusers
import pytest
import torch
import transformers
from launching import torchrun
from tensors import assert_same

import towline

ROOT = Path(__file__).parents[2]
*IN_ONE_PROCESS, ON_RANKS = re.findall(
    r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL
)


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_readmes_code(start_node, tmp_path, monkeypatch):
    config = transformers.GPT2Config(n_layer=3, n_embd=16, n_head=2)
    resident = transformers.GPT2LMHeadModel(config).eval()
    resident.save_pretrained(tmp_path / "gpt2")
    monkeypatch.chdir(tmp_path)
    node = start_node("gpt2=gpt2/")
    names = {}
    for code in IN_ONE_PROCESS:
        exec(code.replace("127.0.0.1:7700", node.address), names)
    assert torch.equal(names["logits"], resident(torch.tensor([[15496, 995]])).logits)
    assert names["copy"].tolist() == [0, 1, 2, 3]
    assert_same(names["serving"].state_dict(), names["trained"].state_dict())
    assert torch.equal(names["mine"][:, :, :2], names["theirs"][:, :, [7, 3]])


def test_the_readmes_code_for_ranks(tmp_path, monkeypatch):
    vae = diffusers.AutoencoderKL(block_out_channels=[32])
    vae.save_pretrained(tmp_path / "vae")
    monkeypatch.chdir(tmp_path)
    report = "torch.save(image, __import__('os').environ['RANK'])"
    Path("rank.py").write_text(ON_RANKS + report)
    torchrun("rank.py", ranks=2)
    alone = vae.decode(torch.ones(1, 4, 32, 32)).sample
    for rank in "01":
        torch.testing.assert_close(torch.load(rank), alone, atol=1e-4, rtol=1e-4)


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    pages = sorted((ROOT / "docs").glob("*.md"))
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *pages]:
        for file, anchor in re.findall(r"]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text()):
            target = path.parent / file if file else path
            assert target.exists(), (path, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (path, file, anchor)
    assert [each for each in pages if f"(docs/{each.name})" not in page("../README.md")] == []


def spelled(name, thing):
    """Returns the name as the reference must spell it, with any arguments that Python knows."""
    if not (inspect.isfunction(thing) or inspect.ismethod(thing)):
        return name
    arguments = inspect.signature(thing).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in arguments if each.name != "self"]
    return f"{name}{inspect.Signature(bare)}"


def test_the_python_reference_is_whole():
    errors = page("transport.md") + "`Error`"
    wanted = list(towline.Agent(None).stats())
    for name in set(towline.__all__) - {"__version__"}:
        thing = getattr(towline, name)
        if not inspect.isclass(thing):
            wanted.append(spelled(name, thing))
        elif issubclass(thing, Exception):
            assert f"`{name}`" in errors
        else:
            members = [each for each in vars(thing) if each[0] != "_" and each != "forward"]
            wanted += [name, *(spelled(each, getattr(thing, each)) for each in members)]
            if f"`{name}(" in page("python.md"):
                wanted.append(spelled(name, thing.__init__))
    assert [each for each in wanted if each not in page("python.md")] == []


@pytest.mark.parametrize(
    "verb", ["serve", "push", "pull", "ls", "rm", "reader-token", "doctor", "bench"]
)
def test_the_commands_reference_is_whole(command, verb):
    own, settings = command(verb, "--help").stdout.split("Transport:")
    for flag in set(re.findall(r"--[\w-]+", own)) - {"--help"}:
        assert flag in page("command.md")
    for name in re.findall(r"^  --([\w-]+)", settings, re.MULTILINE):
        assert f"`{name.replace('-', '_')}`" in page("transport.md")
