"""Propagation of save errors from a lane thread, or from the exit of a `with` block."""

from leviath_persistence.errors import PersistenceError, StorageError


def to_run_error(error: BaseException, run_id: str | None) -> PersistenceError:
    """Convert `error` to a `PersistenceError`, and set its `run_id`."""
    run_error: PersistenceError
    if isinstance(error, PersistenceError):
        # The traceback's frames would retain the snapshot and its bytes.
        run_error = error.with_traceback(None)
    elif isinstance(error, OSError):
        run_error = StorageError(*error.args)
        run_error.__cause__ = error
    else:
        run_error = PersistenceError(repr(error))
        run_error.__cause__ = error
    run_error.run_id = run_id
    return run_error


def is_retryable(error: PersistenceError | None) -> bool:
    return isinstance(error, OSError)


def raise_or_add_note(failure: PersistenceError, exc_value: BaseException | None) -> None:
    """Raise `failure`, or attach it as a note to `exc_value`, which must not be masked."""
    if exc_value is None:
        raise failure
    exc_value.add_note(f"while closing, run {failure.run_id!r} was not saved: {failure}")
