"""Generate the models and reference pages, or with --check verify that they are current.

Then check that the hand-written code covers the schemas.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from api_reference import render_api_reference
from depths import render_depths
from evolution import find_keyword_errors, get_aliases
from keywords import render_keywords
from reference import render_reference

ROOT = Path(__file__).resolve().parent.parent
MODELS = ROOT / "src/leviath_persistence/models/generated"
REFERENCE = ROOT / "docs/fields.md"
API_REFERENCE = ROOT / "docs/api.md"


def _adapt_for_generator(node: dict[str, Any]) -> dict[str, Any]:
    # A document must contain its tag, but the constructor may omit it.
    if "const" in node:
        return node | {"x-default-only-in": "constructor"}
    # The generator needs the values under `enum`, which in the schema would reject all others.
    if "x-extensible-enum" in node:
        return node | {"enum": node["x-extensible-enum"], "x-extensible-enum": True}
    # A deprecated key is written only for a run that still has a value for it.
    if node.get("deprecated") is True:
        return node | {"x-omit-when": "null" if node["default"] is None else "empty"}
    return node


def _drop_alias_descriptions(schema: dict[str, Any]) -> None:
    """A described type alias would add a level of nesting to a service's OpenAPI document."""
    for definition in schema["$defs"].values():
        if not definition.keys() & {"properties", "enum"}:
            definition.pop("description", None)


def _run_module(module: str, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", module, *arguments], cwd=ROOT / "codegen", check=True)


def render_models(schemas: dict[str, Any]) -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as temp_directory:
        inputs = Path(temp_directory, "schemas")
        outputs = Path(temp_directory, "generated")
        inputs.mkdir()
        for name, schema in schemas.items():
            generator_input = json.loads(json.dumps(schema), object_hook=_adapt_for_generator)
            _drop_alias_descriptions(generator_input)
            (inputs / name).write_text(json.dumps(generator_input), "utf-8")
        aliases = json.dumps(get_aliases(schemas))
        _run_module(
            "datamodel_code_generator", "--input", inputs, "--output", outputs, "--aliases", aliases
        )
        (outputs / "keywords.py").write_text(
            render_keywords(schemas["context.schema.json"]), "utf-8"
        )
        (outputs / "depths.py").write_text(render_depths(schemas), "utf-8")
        style = ("--quiet", "--no-cache", "--config", ROOT / "pyproject.toml", outputs)
        _run_module("ruff", "check", "--fix-only", "--config", 'src = ["../src"]', *style)
        _run_module("ruff", "format", *style)
        return {MODELS / path.name: path.read_text("utf-8") for path in outputs.glob("*.py")}


def check_completeness() -> None:
    """Run the checks in a new process, which imports the freshly generated models."""
    command = [sys.executable, ROOT / "codegen/verify.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    if subprocess.run(command, env=environment).returncode:
        sys.exit("The code does not cover schemas/ yet. See docs/schemas.md.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="change nothing; fail on drift")
    check = parser.parse_args().check

    paths = sorted(ROOT.glob("schemas/*.json"))
    schemas = {path.name: json.loads(path.read_bytes()) for path in paths}
    if errors := list(find_keyword_errors(schemas)):
        sys.exit("\n".join(errors))
    expected_files = render_models(schemas)
    expected_files[REFERENCE] = render_reference(schemas)
    expected_files[API_REFERENCE] = render_api_reference(ROOT / "src")
    generated = [*MODELS.glob("*.py"), REFERENCE, API_REFERENCE]
    actual_files = {path: path.read_text("utf-8") for path in generated if path.exists()}
    drifted_paths = sorted(
        path
        for path in expected_files | actual_files
        if expected_files.get(path) != actual_files.get(path)
    )

    if check and drifted_paths:
        names = ", ".join(path.relative_to(ROOT).as_posix() for path in drifted_paths)
        sys.exit(f"Generated files are out of date: {names}. Run `make`.")
    for path in drifted_paths:
        if path in expected_files:
            path.parent.mkdir(exist_ok=True)
            path.write_text(expected_files[path], "utf-8", newline="\n")
        else:
            path.unlink()
        print("updated", path.relative_to(ROOT), flush=True)
    check_completeness()


if __name__ == "__main__":
    main()
