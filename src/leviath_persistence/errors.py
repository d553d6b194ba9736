"""The package's exception hierarchy."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, Self

_MAX_FAULTS_IN_MESSAGE = 5


class PersistenceError(Exception):
    """The base class of the package's exceptions. No exception contains a `callback_secret`."""

    run_id: str | None = None
    """The affected run. Always set on an error that is passed to an `on_error` callback."""


class Fault(NamedTuple):
    """One validation error in a document."""

    pointer: str
    """The JSON pointer of the invalid value. Empty for the entire document."""
    cause: str

    @classmethod
    def at(cls, path: Iterable[str | int], cause: str) -> Self:
        steps = (str(step).replace("~", "~0").replace("/", "~1") for step in path)
        return cls("".join(f"/{step}" for step in steps), cause)

    def __str__(self) -> str:
        return f"{self.pointer}: {self.cause}" if self.pointer else self.cause


class InvalidDocument(PersistenceError, ValueError):
    """A file or a Python value does not match its schema. `faults` lists the validation errors."""

    def __init__(self, source: str, *faults: Fault) -> None:
        super().__init__(source, *faults)
        self.source = source
        self.faults = faults

    def __str__(self) -> str:
        messages = [str(fault) for fault in self.faults[:_MAX_FAULTS_IN_MESSAGE]]
        if len(self.faults) > len(messages):
            messages.append(f"and {len(self.faults) - len(messages)} more")
        return f"{self.source}: {'; '.join(messages)}"


class InvalidArgument(PersistenceError, ValueError):
    """An argument has an invalid value, such as the name of a nonexistent stage or region."""


class InvalidRunId(InvalidArgument):
    """The run id is not a valid directory name."""


class InvalidSignature(PersistenceError, ValueError):
    """A webhook request has a missing or invalid signature."""


class UnsupportedFormat(PersistenceError):
    """The run is from a newer version: it uses an unknown storage format or enum value."""


class FileTooLarge(PersistenceError):
    """A file exceeds the store's `max_file_bytes`, and was not read or written."""


class RunNotFound(PersistenceError):
    """The run does not exist, or its first save is incomplete."""


class AnswerMissing(PersistenceError):
    """`meta.json` describes an answer whose file is missing."""


class BlobNotFound(PersistenceError):
    """The run has no blob with that hash."""


class RunConflict(PersistenceError):
    """The save conflicts with another writer's change. Nothing was written."""


class RunCancelled(RunConflict):
    """Another writer, such as `lev cancel`, cancelled the run."""


class RunDeleted(RunConflict):
    """The run was deleted after it was loaded or last saved."""


class RunTakenOver(RunConflict):
    """The snapshot does not descend from the run's latest commit."""


class RunOwnedByLeviath(RunConflict):
    """Leviath has written to the run's journal, and owns the run. Fork it to continue it."""


class RunIdInUse(RunConflict):
    """The id belongs to a different run, or a run's directory name differs from its id."""


class LaneFull(PersistenceError):
    """A lane's backlog is full: it rejected a log line, or dropped a snapshot's entries."""


class LaneClosed(PersistenceError):
    """The lane accepts no more work: it is closed, or belongs to the parent of a forked process."""


class TimedOut(PersistenceError, TimeoutError):
    """An operation exceeded its timeout."""


class StorageError(PersistenceError, OSError):
    """A read or write failed. For a file system error, see `errno`."""


def check_size(size: int, max_bytes: int, source: str) -> None:
    if size > max_bytes:
        raise FileTooLarge(
            f"{source}: size {size} is over the limit of {max_bytes} bytes (max_file_bytes)"
        )


def is_system_call_error(error: OSError) -> bool:
    """Return False if Python code raised `error`, as with a signal handler's `TimeoutError`."""
    return error.errno is not None or type(error) is OSError


def to_storage_error(error: OSError, path: object) -> StorageError:
    return StorageError(error.errno, error.strerror or str(error), str(path))


@contextmanager
def translate_os_errors(path: object) -> Iterator[None]:
    """Convert an `OSError` into a `StorageError` that names `path`."""
    try:
        yield
    except PersistenceError:
        raise
    except OSError as error:
        if not is_system_call_error(error):
            raise
        raise to_storage_error(error, path) from error
