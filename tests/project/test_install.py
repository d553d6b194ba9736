"""`make test-install`: the built package. These tests download dependencies."""

import os
import subprocess
import sys
import tomllib
import zipfile

import pytest

from pages import assert_page_output_matches, extract_python
from support import ROOT, run_python

pytestmark = pytest.mark.install


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_python("-m", "build", "--no-isolation", "--outdir", directory, ROOT)
    return {
        "wheel": next(directory.glob("*.whl")).as_uri(),
        "sdist": next(directory.glob("*.tar.gz")).as_uri(),
        # Older pip accepts extras with a git URL only if the URL has a host.
        "git": "git+" + ROOT.as_uri().replace("file://", "file://localhost"),
        "wheel file": next(directory.glob("*.whl")),
    }


@pytest.fixture
def interpreter():
    return sys.executable


@pytest.fixture
def run(tmp_path, interpreter):
    """Runs a program in a new virtual environment outside the checkout."""
    run_python("-m", "venv", tmp_path / "venv", interpreter=interpreter)

    def run(program, *arguments, code=0):
        command = [tmp_path / "venv/bin" / program, *arguments]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == code, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run


def test_wheel_contains_schemas_and_py_typed(built):
    with zipfile.ZipFile(built["wheel file"]) as wheel:
        assert "leviath_persistence/py.typed" in wheel.namelist()
        for schema in ROOT.glob("schemas/*.json"):
            assert wheel.read(f"leviath_persistence/schemas/{schema.name}") == schema.read_bytes()


@pytest.mark.parametrize("source", ["wheel", "sdist", "git"])
def test_readme_works_after_fresh_install(built, run, source):
    run("pip", "install", built[source])
    run("python", "-c", extract_python(ROOT / "docs/writing.md"))
    assert "pip install '.[cli]'" in run("lev-runs", "ls", code=2)
    run("pip", "install", f"leviath-persistence[cli] @ {built[source]}")
    assert "complete" in run("lev-runs", "ls", "--dir", "runs")
    assert "0 faults" in run("lev-runs", "check", "runs")
    assert "ActiveClock" in run("lev-runs", "schema", "stages")
    program = "import leviath_persistence.postgres"
    assert "leviath-persistence[postgres]" in run("python", "-c", program, code=1)
    run("pip", "install", f"leviath-persistence[postgres] @ {built[source]}")
    run("python", "-c", program)


def test_wheel_alone_supports_service_host_and_operator_usage(built, run, tmp_path):
    expected = f"leviath-persistence[cli] @ {built['wheel']}", "fastapi", "duckdb"
    run("pip", "install", "--constraint", ROOT / ".requirements-dev.txt", *expected)
    for page in ("README.md", "docs/reading.md", "docs/hosting.md", "docs/operations.md"):
        directory = tmp_path / page
        directory.mkdir(parents=True)
        assert_page_output_matches(ROOT / page, directory, tmp_path / "venv/bin/python")


PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
DECLARED = PROJECT["dependencies"] + PROJECT["optional-dependencies"]["cli"]


def run_quick_tests(run, built, expected, directories):
    tools = "pytest", "hypothesis", "jsonschema"
    run("pip", "install", "--constraint", ROOT / ".requirements-dev.txt", *tools)
    run("pip", "install", built["wheel"], *expected)
    return run("pytest", "-p", "no:cacheprovider", *(ROOT / "tests" / name for name in directories))


def test_package_works_with_lowest_declared_dependencies(built, run):
    lowest = [requirement.split(",")[0].replace(">=", "==") for requirement in DECLARED]
    assert " passed" in run_quick_tests(run, built, lowest, ["models", "codec", "core", "cli"])


@pytest.mark.parametrize("interpreter", [os.environ.get("NEWEST_PYTHON", sys.executable)])
def test_package_works_with_newest_dependencies(built, run):
    directories = ["models", "codec", "core", "journal", "store", "host", "follow", "cli"]
    assert " passed" in run_quick_tests(run, built, DECLARED, directories)
