"""The file names in a runs directory."""

import os
import re
from pathlib import Path
from typing import Literal

from leviath_persistence.errors import InvalidArgument

JOURNAL = "run.lvr"
BLUEPRINT = "blueprint.leviath"
BLOBS = "blobs"
STAGE_LOGS = "stages"
TEMP_FILE_PREFIX = ".lp-tmp-"
"""The name prefix of a file that is being written."""
DELETION_MARKER = ".lp-deleted"
"""A deletion first renames `meta.json` to this name, and removes it last."""
UPLOADS = ".lp-uploads"
"""One line for each repeated blob upload: the hash, and the journal's size at that time."""
HOLD_LOCK_FILE = ".lp-held"
"""Locked for the duration of a `hold`."""
WAITER_LOCK_FILE = ".lp-next"
"""Locked by the next waiter for a `hold`."""
HOLD_LOCK_FILES = HOLD_LOCK_FILE, WAITER_LOCK_FILE
RESERVED_PREFIX = ".lp+"
"""The prefix of this package's entries in a runs directory. No run id contains a plus sign."""
TOMBSTONES = f"{RESERVED_PREFIX}tombstones"
DISPATCHER_PREFIX = f"{RESERVED_PREFIX}dispatcher-"

Pane = Literal["output", "logs"]
"""The dashboard pane that shows a stage's lines."""

is_log_name = re.compile(r"(output|logs)\.log").fullmatch


def get_log_location(stage_index: int, pane: Pane) -> tuple[str, str]:
    """Return the directory name under `stages/` and the file name of a stage's log."""
    if type(stage_index) is not int or stage_index < 0 or pane not in ("output", "logs"):
        raise InvalidArgument(
            f"expected a stage_index >= 0 and the pane 'output' or 'logs', got {stage_index!r} "
            f"and {pane!r}"
        )
    return str(stage_index), f"{pane}.log"


def default_runs_dir() -> Path:
    """Return Leviath's runs directory.

    It is `$LEVIATH_RUNS_DIR`, or else `.leviath/runs` under `$LEVIATH_HOME` or the home directory.
    """
    if runs := os.environ.get("LEVIATH_RUNS_DIR"):
        return Path(runs)
    return Path(os.environ.get("LEVIATH_HOME") or Path.home(), ".leviath", "runs")
