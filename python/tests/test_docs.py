"""The docs' links lead somewhere, and the reference has the names that the code has."""

import re
from pathlib import Path

import pytest

import tilewright as tw

ROOT = Path(__file__).parents[2]
REFERENCE = (ROOT / "docs" / "reference.md").read_text()
LINK = re.compile(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)")


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def names(text):
    return set(re.findall(r"`(?:\w+::)?(\w+)`", text))


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in LINK.findall(prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_reference_has_every_python_and_c_function():
    python = REFERENCE[: REFERENCE.index("## C++")]
    assert {*tw.__all__, *tw.dist.__all__, *tw.aicore.__all__} - names(python) == set()
    header = (ROOT / "include" / "tilewright" / "tilewright.h").read_text()
    assert set(re.findall(r"(tw_\w+)\(", header)) - names(REFERENCE) == set()


def test_the_reference_names_the_right_headers():
    rows = [row for row in REFERENCE.splitlines() if "../include" in row]
    assert len(rows) > 30
    for row in rows:
        headers = [ROOT / path for path in re.findall(r"\(\.\./(include/[^)]*)\)", row)]
        if headers[0].parent.name == "tilewright" and headers[0].suffix == ".hpp":
            headers = ROOT.glob("include/**/*.hpp")  # It only includes others.
        words = {word for header in headers for word in re.findall(r"\w+", header.read_text())}
        assert names(row) - words == set(), row
