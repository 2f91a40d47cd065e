"""Runs the manual's Python examples: each page's blocks in order, as one program, in an empty folder.

A small random model stands in for any that a page loads from the hub. They run on the CPU, since a GPU would take
minutes to compile them, and the other tests cover its kernels.
"""

import pathlib
import re

import jax
import pytest

from gpt2_jax import LanguageModel
from gpt2_jax.checkpoint import sources
from gpt2_jax.tokenization import read_tokenizer
from tests.checkpoints import SINGLE
from tests.models import tiny_model

ROOT = pathlib.Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```$", re.DOTALL | re.MULTILINE)
HUB_NAME = re.compile(
    r"openai-community/gpt2(-medium|-large|-xl)?|distilbert/distilgpt2|HuggingFaceTB/SmolLM2-135M-Instruct"
)
MANUAL = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in MANUAL if b"```python" in page.read_bytes()]


@pytest.fixture(scope="module")
def on_the_cpu():
    with jax.default_device("cpu"):
        yield


@pytest.fixture(scope="module")
def stand_in(on_the_cpu, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("stand-in"), read_tokenizer(SINGLE)
    LanguageModel(tiny_model(vocab_size=tokenizer.vocab_size, n_positions=1024, n_layer=1), tokenizer).save(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page, stand_in, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        sources,
        "Repository",
        lambda name, *_: sources.Folder(stand_in) if HUB_NAME.fullmatch(name) else pytest.fail(name),
    )
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    blocks = list(BLOCK.finditer(text))
    assert len(blocks) == text.count("```python"), "an example is indented, or is not closed"
    for block in blocks:
        before = "\n" * text.count("\n", 0, block.start(1))  # so that a traceback gives the page's own line
        exec(compile(before + block[1], page, "exec"), names)


def test_links_lead_to_a_file_and_a_heading():
    broken = []
    for page in MANUAL:
        for link in re.findall(r"\]\((?!https?:)(\S+?)\)", BLOCK.sub("", page.read_text(encoding="utf-8"))):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
