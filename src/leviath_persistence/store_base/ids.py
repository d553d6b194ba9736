"""Run ids and blob names."""

import json
import os
import re
import sys
from hashlib import blake2b

from leviath_persistence.core.process import resolve_timestamp
from leviath_persistence.errors import InvalidRunId
from leviath_persistence.models.generated import RunMeta

is_run_id = re.compile(r"(?!\.\.?\Z)[A-Za-z0-9._-]{1,255}").fullmatch
is_blob_name = re.compile(r"[0-9a-f]{64}").fullmatch
# Windows reserves device names, and strips a trailing dot.
_WINDOWS_RESERVED_NAME = re.compile(r"(?i)(CON|PRN|AUX|NUL|COM[0-9]|LPT[0-9])(\..*)?|.*\.")


def check_run_id(run_id: str) -> None:
    if not isinstance(run_id, str) or not is_run_id(run_id):
        raise InvalidRunId(
            f"run_id {run_id!r} is invalid: expected 1 to 255 ASCII letters, digits, '.', '_' "
            "or '-', other than '.' and '..'"
        )
    if sys.platform == "win32" and _WINDOWS_RESERVED_NAME.fullmatch(run_id):
        raise InvalidRunId(f"run_id {run_id!r} is not a valid directory name on this system")


def new_run_id(agent_name: str, now_secs: int | None = None) -> str:
    """Return a new id in Leviath's format: `<agent>-<Unix seconds>-<12 random hex digits>`."""
    name = re.sub(r"[^A-Za-z0-9-]", "-", agent_name[:200])
    return f"{name}-{resolve_timestamp(now_secs)}-{os.urandom(6).hex()}"


def is_generated_run_id(run_id: str, secs: int) -> bool:
    """Return whether `run_id` has the format of `new_run_id` for the timestamp `secs`."""
    return re.search(rf"-{secs}-[0-9a-f]{{12}}\Z", run_id) is not None


def hash_name(*values: object) -> str:
    """Return a file name that identifies `values` without revealing them."""
    return blake2b(json.dumps(values).encode(), digest_size=16).hexdigest()


def get_tombstone_name(meta: RunMeta) -> str:
    return hash_name(meta.run_id, meta.started_at)
