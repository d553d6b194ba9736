"""Execution of a manual page as a test.

Its `python` blocks form one program, and the commands in its `console` blocks run in page order.
The output must match the `console` and `text` blocks, where `...` is a wildcard. Other blocks, such
as `sh`, are not run.
"""

import doctest
import os
import re
import shutil
import sys
from pathlib import Path

from support import ROOT, RUNS, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def find_code_blocks(page, *languages):
    blocks = _BLOCK.findall(page.read_text("utf-8"))
    return [(language, text) for language, text in blocks if language in languages]


def extract_python(page):
    return "\n".join(text for _, text in find_code_blocks(page, "python"))


def extract_commands(text):
    return [line.removeprefix("$ ") for line in text.splitlines() if line.startswith("$ ")]


def build_program_and_output(page):
    program, output = ["import subprocess"], []
    for language, text in find_code_blocks(page, "python", "console", "text"):
        if language == "python":
            program.append(text)
            continue
        for command in extract_commands(text) if language == "console" else ():
            program.append(f"subprocess.run({command!r}, shell=True, check=True)")
        output += [line for line in text.splitlines() if not line.startswith("$ ")]
    return "\n".join(program), "\n".join(output)


def assert_page_output_matches(page, directory, interpreter=sys.executable):
    """`directory` serves as the checkout."""
    shutil.copytree(RUNS / "0.6.4", directory / "tests/fixtures/runs/0.6.4", dirs_exist_ok=True)
    program, expected = build_program_and_output(page)
    environment = os.environ | {
        "PATH": f"{Path(interpreter).parent}{os.pathsep}{os.environ['PATH']}",
        "LEVIATH_RUNS_DIR": str(directory / "leviath-runs"),
        "COLUMNS": "100",
    }
    output_text = run_python(
        "-u", "-c", program, cwd=directory, env=environment, interpreter=interpreter
    )
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    assert doctest.OutputChecker().check_output(expected, output_text, flags), output_text
