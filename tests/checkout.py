"""A copy of the project in which a test can edit the schemas and run `make`."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager

from support import ROOT, run_python


class Checkout:
    def __init__(self, directory):
        self.directory = directory
        ignored = shutil.ignore_patterns("__pycache__")
        for name in ("schemas", "codegen", "src", "docs", "tests"):
            shutil.copytree(ROOT / name, directory / name, symlinks=True, ignore=ignored)
        for name in ("pyproject.toml", "README.md", "CHANGELOG.md"):
            shutil.copy(ROOT / name, directory)

    @contextmanager
    def edit_definitions(self, name):
        path = self.directory / f"schemas/{name}.schema.json"
        schema = json.loads(path.read_bytes())
        yield schema["$defs"]
        # Without symbolic links, the package's schemas directory is a copy.
        for element in (path, self.directory / "src/leviath_persistence/schemas" / path.name):
            element.write_text(json.dumps(schema))

    def edit_source(self, module, old, new):
        path = self.directory / "src/leviath_persistence" / module
        text = path.read_text("utf-8")
        assert text.count(old) == 1
        path.write_text(text.replace(old, new), "utf-8")

    def run_python(self, *arguments):
        return run_python(*arguments, **self._get_process_options())

    def run_failing_python(self, *arguments):
        command = [sys.executable, *arguments]
        result = subprocess.run(
            command, capture_output=True, text=True, **self._get_process_options()
        )
        assert result.returncode == 1
        assert "Traceback" not in result.stderr
        return result.stdout + result.stderr

    def run_make(self):
        return self.run_python("codegen/generate.py")

    def check_types(self):
        """`make` runs mypy after the generator."""
        self.run_python("-m", "mypy", "--strict", "src")

    def run_failing_make(self):
        return self.run_failing_python("codegen/generate.py")

    def _get_process_options(self):
        return {
            "cwd": self.directory,
            "env": os.environ | {"PYTHONPATH": str(self.directory / "src")},
        }


def add_member(definitions, union, name, tag_key, tag):
    definitions[union]["oneOf"].append({"$ref": f"#/$defs/{name}"})
    definitions[name] = {
        "description": "A new member.",
        "type": "object",
        "required": [tag_key],
        "properties": {tag_key: {"description": "Its tag.", "type": "string", "const": tag}},
    }
