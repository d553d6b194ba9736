"""The README and the manual."""

import os
import re
import sys

import pytest

from pages import PAGES, assert_page_output_matches, extract_python, find_code_blocks
from support import EXAMPLES, ROOT, run_python

FRAMEWORK_EXAMPLES = sorted(EXAMPLES.glob("with_*.py"))
POSTGRES_PAGE = ROOT / "docs/postgres.md"
RUNNABLE = [
    page for page in PAGES if find_code_blocks(page, "python", "console") and page != POSTGRES_PAGE
]


@pytest.mark.slow
@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_page_output_matches_documentation(page, tmp_path):
    if find_code_blocks(page, "console") and sys.platform == "win32":
        pytest.skip("its commands need a POSIX shell")
    assert_page_output_matches(page, tmp_path)


@pytest.mark.postgres
def test_postgres_page_output_matches_documentation(server, tmp_path, monkeypatch):
    import psycopg

    with psycopg.connect(server.url, autocommit=True) as connection:
        connection.execute("CREATE DATABASE manual")
    monkeypatch.setenv("DATABASE_URL", server.url.replace("///postgres", "///manual"))
    assert_page_output_matches(POSTGRES_PAGE, tmp_path)


def assert_passes_type_check(files, directory):
    """`jsonschema` is exempt, because it ships no type annotations."""
    (directory / "mypy.ini").write_text(
        "[mypy]\ncheck_untyped_defs = true\n[mypy-jsonschema]\nignore_missing_imports = true\n"
    )
    environment = os.environ | {"MYPYPATH": str(EXAMPLES)}
    assert "no issues" in run_python("-m", "mypy", *files, cwd=directory, env=environment)


@pytest.mark.slow
def test_pages_and_examples_pass_type_check(tmp_path):
    files = [file for file in EXAMPLES.glob("*.py") if file not in FRAMEWORK_EXAMPLES]
    for page in filter(extract_python, PAGES):
        files.append(tmp_path / f"page_{page.stem}.py")
        files[-1].write_text(extract_python(page), "utf-8")
    assert_passes_type_check(files, tmp_path)


@pytest.mark.frameworks
def test_framework_examples_pass_type_check(tmp_path):
    assert_passes_type_check(FRAMEWORK_EXAMPLES, tmp_path)


def get_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / (file or page.name)).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert anchor in ["", *map(get_anchor, headings)]
