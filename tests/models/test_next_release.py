"""Takes a copy of the project through an entire Leviath release, as docs/schemas.md describes."""

import json

import pytest

from checkout import Checkout, add_member
from support import ALL_RUNS, SECRET

pytestmark = pytest.mark.slow

MODELS_WITH_USAGE = ("meta", "RunMeta"), ("stages", "StageRecord"), ("stages", "StageVisitRecord")
REMOVED_KEYS = "pid", "callback_secret"
ERROR_KIND = {
    "description": "The category of the error.",
    "type": ["string", "null"],
    "default": None,
    "x-omit-when": "null",
}


def rename_key(definition, old_key, new_key):
    definition["properties"] = {
        new_key if key == old_key else key: node for key, node in definition["properties"].items()
    }
    definition["required"] = [new_key if key == old_key else key for key in definition["required"]]


def copy_release_into_schemas(checkout):
    """Edit the schemas without regard for old files. Return the original keys of `RunMeta`."""
    with checkout.edit_definitions("meta") as definitions:
        keys = definitions["RunMeta"]["properties"]
        original_keys = keys.copy()
        for key in REMOVED_KEYS:
            del keys[key]
        keys["error_kind"] = ERROR_KIND
        add_member(definitions, "KnownWaitReason", "RateLimit", "reason", "rate_limit")
    with checkout.edit_definitions("stages") as definitions:
        definitions["StageRunStatus"]["x-extensible-enum"] += ["paused", "cancelled"]
    for schema_name, model_name in MODELS_WITH_USAGE:
        with checkout.edit_definitions(schema_name) as definitions:
            rename_key(definitions[model_name], "unpriced_calls", "unknown_calls")
            del definitions[model_name]["properties"]["unknown_calls"]["x-aliases"]
    return original_keys


def apply_schema_remedies(checkout, original_keys):
    with checkout.edit_definitions("meta") as definitions:
        for key in REMOVED_KEYS:
            definitions["RunMeta"]["properties"][key] = original_keys[key] | {"deprecated": True}
        definitions["UnknownWaitReason"]["properties"]["reason"]["not"]["enum"] += ["rate_limit"]
    for schema_name, model_name in MODELS_WITH_USAGE:
        with checkout.edit_definitions(schema_name) as definitions:
            definitions[model_name]["properties"]["unknown_calls"]["x-aliases"] = ["unpriced_calls"]


def apply_table_remedies(checkout):
    checkout.edit_source("codec/audit.py", '= ("unknown_calls",)', "= ()")
    checkout.edit_source(
        "__init__.py", "    ReadPathGrantCounts,\n", "    RateLimit, ReadPathGrantCounts,\n"
    )
    checkout.edit_source("__init__.py", '    "NeedsSetup",\n', '    "NeedsSetup", "RateLimit",\n')
    for old_text, added_text in [
        ("    NeedsSetup,\n", "RateLimit,"),
        ("    NeedsSetup: WaitTarget.OPERATOR,\n", "RateLimit: WaitTarget.OPERATOR,"),
        ("STAGE_HAS_ENDED = {", "StageRunStatus.PAUSED: False, StageRunStatus.CANCELLED: True,"),
    ]:
        checkout.edit_source("core/status.py", old_text, old_text + added_text)
    saved_as = 'field(default=0, metadata=saved_as("unknown_calls"))'
    checkout.edit_source(
        "core/totals.py", "unpriced_calls: int = 0", f"unpriced_calls: int = {saved_as}"
    )


def map_new_stage_statuses(checkout):
    for name, old_name in [("PAUSED", "ACTIVE"), ("CANCELLED", "ERROR")]:
        row = f"(RunStatus.{name}, StageRunStatus.%s)"
        checkout.edit_source("core/status.py", row % old_name, row % name)


def assert_fixture_comparisons_pass(checkout):
    """Remapping a stage status changes the files on purpose, so this runs before that edit."""
    test_paths = (
        "tests/codec/test_recordings.py",
        "tests/core/test_vectors.py",
        "tests/models/test_schemas.py",
        "tests/store/test_writing.py",
    )
    assert " passed" in checkout.run_python("-m", "pytest", "--quiet", *test_paths)


def make_release(checkout):
    """Return the error text of each `make` run that failed."""
    original_keys = copy_release_into_schemas(checkout)
    error_texts = [checkout.run_failing_make()]
    apply_schema_remedies(checkout, original_keys)
    error_texts.append(checkout.run_failing_make())
    apply_table_remedies(checkout)
    error_texts.append(checkout.run_failing_make())
    assert_fixture_comparisons_pass(checkout)
    map_new_stage_statuses(checkout)
    # The manual asks for this field.
    last_field = "    children: list[str] = field(default_factory=list)\n"
    new_field = "    error_kind: str | None = None\n"
    checkout.edit_source("core/components.py", last_field, last_field + new_field)
    checkout.run_make()
    checkout.check_types()
    return error_texts


PRINT_RECORDED_VALUES = """
import json, pathlib, sys
import leviath_persistence as lp

for path in map(pathlib.Path, sys.argv[1:]):
    saved = lp.RunStore(path.parent).load(path.name)
    continued = lp.snapshot_agent(lp.restore_agent(saved), saved.meta.updated_at)
    visits = [visit for stage in saved.stages for visit in stage.visits]
    print(json.dumps({
        "counts": [model.unknown_calls for model in (saved.meta, *saved.stages, *visits)],
        "printed": repr(saved.meta) + saved.meta.model_dump_json(),
        "continued": json.loads(lp.dump_meta(continued.meta)),
    }))
"""

PRINT_NEW_RUN = """
import json
import leviath_persistence as lp

store = lp.RunStore("runs")
agent = lp.start_agent("helper", "Help", ["plan"], run_id="run", callback_secret="s3cret")
agent.record_call(provider="acme", model="big", prompt_tokens=1)
agent.state.error_kind = "timeout"
for change in (lambda: agent.wait(lp.RateLimit()), agent.cancel):
    change()
    store.save(agent)
    print(json.dumps([json.load(open(f"runs/run/{name}.json")) for name in ("meta", "stages")]))
"""


def assert_make_requested_each_edit(error_texts):
    schema_errors, table_errors, status_errors = error_texts
    for key in (*REMOVED_KEYS, "unpriced_calls"):
        assert f"The schemas lack the recorded key {key!r}" in schema_errors
    assert "at /*/visits/*/unpriced_calls" in schema_errors
    assert "the `not` list of UnknownWaitReason" in schema_errors
    for remedy in ('saved_as("unknown_calls")', "UNRELEASED_ALIASES", "WAIT_TARGETS", "Export it"):
        assert remedy in table_errors
    assert "'cancelled' is new. Add it to STAGE_HAS_ENDED" in table_errors
    assert "No code writes the stage status 'paused'" in status_errors
    assert "No code writes the stage status 'cancelled'" in status_errors


def assert_recordings_load(checkout):
    output = checkout.run_python("-W", "error", "-c", PRINT_RECORDED_VALUES, *ALL_RUNS)
    assert SECRET in output
    for run_directory, line in zip(ALL_RUNS, output.splitlines(), strict=True):
        values = json.loads(line)
        meta = json.loads((run_directory / "meta.json").read_bytes())
        stages = json.loads((run_directory / "stages.json").read_bytes())
        visits = [visit for stage in stages for visit in stage.get("visits", ())]
        expected_counts = [keys.get("unpriced_calls", 0) for keys in (meta, *stages, *visits)]
        assert values["counts"] == expected_counts
        assert SECRET not in values["printed"]
        assert values["continued"].get("callback_secret") == meta["callback_secret"]
        assert "unpriced_calls" not in values["continued"]


def assert_new_run_has_new_form(checkout):
    paused, cancelled = map(json.loads, checkout.run_python("-c", PRINT_NEW_RUN).splitlines())
    meta, (stage,) = paused
    assert not meta.keys() & {*REMOVED_KEYS, "unpriced_calls"}
    assert (meta["error_kind"], meta["waiting_on"]) == ("timeout", {"reason": "rate_limit"})
    assert [keys["unknown_calls"] for keys in (meta, stage, *stage["visits"])] == [1, 1, 1]
    assert (stage["status"], cancelled[1][0]["status"]) == ("paused", "cancelled")


def test_release_needs_only_the_edits_that_make_and_the_manual_request(tmp_path):
    checkout = Checkout(tmp_path)
    assert_make_requested_each_edit(make_release(checkout))
    assert_recordings_load(checkout)
    assert_new_run_has_new_form(checkout)
