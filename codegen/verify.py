"""Run the checks that need the generated models. `generate.py` starts this in a new process."""

import sys
import traceback
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def find_errors() -> list[str]:
    # After a schema change, even importing the package can raise.
    import completeness
    import recordings

    errors = [*recordings.find_recording_errors(), *completeness.find_errors()]
    if not errors:  # Any of them could also fail the trial run, with a less specific message.
        completeness.save_trial_run()
    return errors


def format_exception(error: Exception) -> str:
    """Name the innermost line of the package that raised `error`, apart from generic helpers."""
    location = ""
    for frame in traceback.extract_tb(error.__traceback__):
        path = Path(frame.filename)
        if path.is_relative_to(ROOT / "src") and path.parent.name != "models":
            location = f"{path.relative_to(ROOT).as_posix()}:{frame.lineno}: "
    return (
        f"{location}{type(error).__name__}: {error}\n"
        "This code uses a name that the schemas no longer declare, or omits a required key. "
        "Update each use of it in src/."
    )


def main() -> None:
    try:
        errors = find_errors()
    except Exception as error:
        errors = [format_exception(error)]
    if errors:
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
