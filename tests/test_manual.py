"""The manual's links lead somewhere, and its examples run. Those for extending are in test_extending.py."""

import re

import pytest

from monitor.memory.hooks import HOOK_CLASSES
from tests.harness import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def anchors_of(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_examples_of_memory_estimates_run(capsys):
    names = {"__name__": "example"}
    try:
        for code in re.findall(r"```python\n(.*?)```", (REPOSITORY / "docs/memory.md").read_text(), re.DOTALL):
            exec(code, names)
    finally:
        HOOK_CLASSES.pop("my-model", None)
    assert names["estimate"].by_category["optimizer_state"] == pytest.approx(2 * 4 * 4096 * 4097, rel=0.01)
    assert re.search(r"optimizer state +0 B", capsys.readouterr().out)
