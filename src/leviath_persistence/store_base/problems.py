"""The errors that a listing reports for unreadable runs."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema

from leviath_persistence.codec.load import META_FILE
from leviath_persistence.core.text import escape_surrogates
from leviath_persistence.errors import PersistenceError, RunNotFound
from leviath_persistence.models.serialization import build_serialization_schema


class Problem(NamedTuple):
    """An unreadable run, or an orphaned directory."""

    path: Path
    """The run's directory, or its `meta.json`."""
    cause: PersistenceError

    def __str__(self) -> str:
        text = str(self.cause)
        return text if str(self.path) in text else f"{self.path}: {text}"

    @classmethod
    def __get_pydantic_core_schema__(
        cls, _source: type, handler: GetCoreSchemaHandler
    ) -> CoreSchema:
        return build_serialization_schema(cls, ServedProblem, _serialize_problem, handler)


@dataclass
class ServedProblem:
    """An unreadable run. Paths are relative to the runs directory."""

    path: str
    error: str
    cause: str


def _serialize_problem(problem: Problem) -> ServedProblem:
    path, error = problem
    root = path.parents[1] if path.name == META_FILE else path.parent
    # `str` of an `OSError` escapes the file name, which would defeat the replacement of `root`.
    cause = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    cause = cause.replace(os.path.join(root, ""), "").replace(str(root), ".")
    relative_path = path.relative_to(root).as_posix()
    return ServedProblem(
        escape_surrogates(relative_path), type(error).__name__, escape_surrogates(cause)
    )


def get_unreadable_run_ids(problems: list[Problem], root: str | Path) -> set[str]:
    """Return the ids of the runs in `problems`, excluding orphaned directories."""
    run_problems = (problem for problem in problems if not isinstance(problem.cause, RunNotFound))
    return {problem.path.relative_to(root).parts[0] for problem in run_problems}
