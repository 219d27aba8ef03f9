"""The README's code runs, the links lead somewhere, and the references are whole."""

import inspect
import re
from pathlib import Path

import pytest
import transformers
from guides import blocks_of
from hub import SMOLLM2, downloaded

import towline

ROOT = Path(__file__).parents[2]


def page(name):
    return (ROOT / "docs" / name).read_text()


def test_the_readmes_code(capsys):
    folder = downloaded(SMOLLM2)
    names = {}
    for language, code in blocks_of(page("../README.md")):
        if language == "python":
            exec(code, names)
    whole = transformers.AutoModelForCausalLM.from_pretrained(folder)
    answer = whole.generate(**names["inputs"], max_new_tokens=30)[0]
    assert capsys.readouterr().out == names["tokenizer"].decode(answer) + "\n"
    held = towline.streamer_of(names["model"]).stats()
    assert held["resident_bytes"] + held["slots"] * held["slot_bytes"] <= 128 << 20
    assert sum(weight.nbytes for weight in whole.parameters()) == pytest.approx(257 << 20, 0.01)
    assert names["copy"].tolist() == [0, 1, 2, 3]


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    pages = sorted((ROOT / "docs").rglob("*.md"))
    for path in [ROOT / "README.md", ROOT / "CHANGELOG.md", *pages]:
        for file, anchor in re.findall(r"]\(([\w./-]*)(?:#([\w-]+))?\)", path.read_text()):
            target = path.parent / file if file else path
            assert target.exists(), (path, file)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, (path, file, anchor)
    readme = page("../README.md")
    assert [each for each in pages if f"({each.relative_to(ROOT)})" not in readme] == []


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
