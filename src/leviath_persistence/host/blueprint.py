"""A model of how Leviath interprets a blueprint when it resumes a run."""

import tomllib
from pathlib import Path
from typing import Any, NoReturn

from leviath_persistence.core.agent import CONVERSATION, TASK
from leviath_persistence.core.window import Region
from leviath_persistence.errors import Fault, InvalidArgument, InvalidDocument, translate_os_errors
from leviath_persistence.host.toml_order import find_misplaced_table
from leviath_persistence.store.disk.directory import read_file
from leviath_persistence.store_base.store import DEFAULT_MAX_FILE_BYTES

Table = dict[str, Any]

INSTRUCTIONS = "stage_instructions"

_CONVERSATION = {"kind": "sliding_window", "max_tokens": 10_000}
_DEFAULT_LAYOUT: dict[str, Table] = {"system": {"kind": "pinned"}, CONVERSATION: _CONVERSATION}
_IMPLICIT_REGIONS: dict[str, Table] = {
    CONVERSATION: _CONVERSATION | {"max_items": 50},
    "tool_results": {},
    "final_output": {"kind": "pinned"},
    INSTRUCTIONS: {"kind": "pinned"},
}
_TASK_SEEDS = "task", "task_input", {"caller": "task"}
_DEFAULT_ITEMS = 10
_DEFAULT_TOKENS = 5_000
_EXTRA_ITEMS_KEYS = {"bulk": "overflow", "compact": "compact_count"}
"""For each eviction strategy, the key that allows a sliding window to exceed `max_items`."""

# A resumed agent does not enter its stage, so it takes these settings from the entry stage.
_ENTRY_STAGE_SETTINGS = "tool_permissions", "sandbox", "required_tools", "tool_accepts"
# It takes these settings from the entry stage or the first stage.
_ENTRY_OR_FIRST_STAGE_SETTINGS = "context.hide", "context.regions", "security", "accepts_messages"


def _get_value(table: Any, dotted_key: str) -> Any:
    for key in dotted_key.split("."):
        if isinstance(table, dict):
            table = table.get(key)
    return table


class Blueprint:
    def __init__(self, path: Path) -> None:
        self.path = path
        text, document = self._read_file()
        self.stages = self._get_tables(document, "stages")
        """The stages, in file order."""
        if not self.stages:
            self._reject("stages", "the blueprint has no stages; expected at least one")
        self._check_order(text, "stages")
        self._first_stage = next(iter(self.stages))
        self._entry_stage = _get_value(document, "agent.entry_stage") or self._first_stage
        if not isinstance(self._entry_stage, str) or self._entry_stage not in self.stages:
            self._reject(
                "agent.entry_stage", f"is {self._entry_stage!r}; expected the name of a stage"
            )

        layout = self._get_tables(document, "context.regions") or _DEFAULT_LAYOUT
        self._check_order(text, "context.regions")
        first_stages_layout = self._get_tables(self.stages[self._first_stage], "context.regions")
        self.regions = _IMPLICIT_REGIONS | layout | first_stages_layout
        """The regions of a resumed agent."""
        self.task_regions = _find_task_regions(layout) or ([TASK] if TASK in self.regions else [])

    def _read_file(self) -> tuple[str, Table]:
        with translate_os_errors(self.path):
            data, _ = read_file(str(self.path), DEFAULT_MAX_FILE_BYTES, follow_links=True)
        try:
            text = data.decode("utf-8-sig")
            return text, tomllib.loads(text)
        except UnicodeDecodeError as error:
            cause = f"is not UTF-8 at byte {error.start}; expected UTF-8"
        except (ValueError, RecursionError) as error:
            cause = (
                f"is not TOML 1.0: {error}. Leviath also accepts TOML 1.1, which tomllib does "
                "not, so avoid a line break or a trailing comma in an inline table"
            )
        raise InvalidDocument(str(self.path), Fault("", cause))

    def _reject(self, dotted_key: str, cause: str) -> NoReturn:
        raise InvalidDocument(str(self.path), Fault.at(dotted_key.split("."), cause))

    def _get_tables(self, parent: Table, dotted_key: str) -> dict[str, Table]:
        tables = _get_value(parent, dotted_key) or {}
        if not isinstance(tables, dict) or not all(
            isinstance(table, dict) for table in tables.values()
        ):
            self._reject(dotted_key, "expected a table of tables")
        return tables

    def _check_order(self, text: str, dotted_key: str) -> None:
        name = find_misplaced_table(text, tuple(dotted_key.split(".")))
        if name is not None:
            self._reject(
                dotted_key,
                f"the order of {name!r} is ambiguous; move [{dotted_key}.{name}] before its "
                "sub-tables",
            )

    def check_stage_settings(self, stage: str) -> None:
        """Raise if Leviath would run `stage` with another stage's settings."""
        inherited = [
            (self._entry_stage, key)
            for key in (*_ENTRY_STAGE_SETTINGS, *_ENTRY_OR_FIRST_STAGE_SETTINGS)
        ]
        inherited += [(self._first_stage, key) for key in _ENTRY_OR_FIRST_STAGE_SETTINGS]
        for other_stage, key in inherited:
            if self._get_setting(stage, key) != self._get_setting(other_stage, key):
                raise InvalidArgument(
                    f"Leviath would run the stage {stage!r} with the {key} of "
                    f"{other_stage!r}: set the same value in both, or use a blueprint that "
                    "starts at this stage"
                )

    def _get_setting(self, stage: str, key: str) -> object:
        """Return the setting, normalized so that equivalent values compare equal."""
        value = _get_value(self.stages[stage], key)
        if key == "accepts_messages":
            return value is not False
        if isinstance(value, list):
            value = sorted(map(repr, value))
        return value or None

    def check_region_capacity(self, region: Region) -> None:
        """Raise if Leviath would drop `region`, or immediately evict some of its entries."""
        declared = self.regions.get(region.name)
        if declared is None:
            raise InvalidArgument(
                f"Leviath would drop the regions {[region.name]}: declare them under "
                "[context.regions]"
            )
        if declared.get("kind") == "pinned":
            return
        for key, limit in _get_region_limits(declared).items():
            size = region.current_tokens if key == "max_tokens" else len(region.entries)
            if size > limit:
                raise InvalidArgument(
                    f"Leviath would evict from {region.name!r} immediately: its size is "
                    f"{size}, and its {key} is {limit}; raise the limit under "
                    "[context.regions], or trim the region"
                )


def _get_region_limits(declared: Table) -> dict[str, int]:
    """Return a region's limits, by the name to use in an error message."""
    keys = dict(declared)
    if declared.get("kind") == "sliding_window":
        keys.setdefault("max_items", _DEFAULT_ITEMS)
    # A budget is a fraction of the model's window, whose size is unknown here.
    if "budget" not in declared:
        keys.setdefault("max_tokens", _DEFAULT_TOKENS)
    names = "max_items", "max_entries", "max_tokens"
    limits = {name: keys[name] for name in names if type(keys.get(name)) is int}

    extra_key = _EXTRA_ITEMS_KEYS.get(str(declared.get("strategy")))
    if extra_key and "max_items" in limits:
        extra_items = declared.get(extra_key, _DEFAULT_ITEMS)
        if type(extra_items) is int:
            limits[f"max_items + {extra_key}"] = limits.pop("max_items") + extra_items
    return limits


def _find_task_regions(layout: dict[str, Table]) -> list[str]:
    """Return the regions seeded with the task, or else the pinned `task` or first pinned region."""
    pinned = [name for name, region in layout.items() if region.get("kind") == "pinned"]
    default_regions = [TASK] if TASK in pinned else pinned[:1]
    seeded_regions = []
    for name, region in layout.items():
        if name == TASK and region.get("seed", "input") in ("input", *_TASK_SEEDS):
            seeded_regions += default_regions or [TASK]
        elif region.get("seed") in _TASK_SEEDS:
            seeded_regions.append(name)
    return seeded_regions or default_regions
