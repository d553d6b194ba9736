"""After a schema change in a copy of the project, `make` succeeds or reports what is missing."""

import json
import re
import shutil

import pytest

from checkout import Checkout, add_member
from support import RECORDED_STORE

pytestmark = pytest.mark.slow

OPTIONAL_KEY = {
    "description": "How urgent it is.",
    "type": ["integer", "null"],
    "default": None,
    "x-omit-when": "null",
}
ALWAYS_WRITTEN_KEY = {"description": "Tokens of thought.", "type": "integer", "default": 0}


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path)


def test_make_output_is_independent_of_directory(checkout):
    assert checkout.run_make() == ""


def test_check_names_outdated_files(checkout):
    with checkout.edit_definitions("meta") as definitions:
        definitions["RunMeta"]["properties"]["priority"] = OPTIONAL_KEY
    error_text = checkout.run_failing_python("codegen/generate.py", "--check")
    assert "docs/fields.md" in error_text
    assert "meta_schema.py" in error_text


OPTIONAL_KEY_PROGRAM = """
import json, sys
import leviath_persistence as lp

document = json.load(open(sys.argv[1]))
meta = lp.load_meta(json.dumps(document | {"priority": 3}))
assert meta.priority == 3 and not meta.model_extra
assert b"priority" not in lp.dump_meta(lp.load_meta(json.dumps(document)))
assert "priority" in lp.load_schema("meta")["$defs"]["RunMeta"]["properties"]
try:
    lp.load_meta(json.dumps(document | {"priority": "high"}))
except lp.InvalidDocument as error:
    print(error)
again = lp.snapshot_agent(lp.restore_agent(lp.Snapshot(meta)), 5).meta
print(json.loads(lp.dump_meta(again))["priority"])
"""


def test_optional_key_needs_only_make(checkout):
    with checkout.edit_definitions("meta") as definitions:
        definitions["RunMeta"]["properties"]["priority"] = OPTIONAL_KEY
    checkout.run_make()
    assert "How urgent it is." in (checkout.directory / "docs/fields.md").read_text("utf-8")
    output_text = checkout.run_python(
        "-c", OPTIONAL_KEY_PROGRAM, RECORDED_STORE.root / "running/meta.json"
    )
    assert output_text.splitlines() == ["meta.json: /priority: should be a valid integer", "3"]


NEW_STATUS_PROGRAM = """
import json, sys
import leviath_persistence as lp

meta = lp.load_meta(json.load(open(sys.argv[1])) | {"status": "timed_out"})
print(lp.has_stopped(meta), lp.restore_agent(lp.Snapshot(meta)).state.status)
"""


def test_make_fails_until_new_run_status_is_mapped(checkout):
    with checkout.edit_definitions("meta") as definitions:
        definitions["RunStatus"]["x-extensible-enum"].append("timed_out")
    location = "AGENT_STATUS_BY_RUN_STATUS in src/leviath_persistence/core/status.py"
    assert f"'timed_out' is new. Add it to {location}" in checkout.run_failing_make()

    row = "RunStatus.TIMED_OUT: AgentStatus.ERROR,"
    checkout.edit_source(
        "core/status.py", "AGENT_STATUS_BY_RUN_STATUS = {", "AGENT_STATUS_BY_RUN_STATUS = {" + row
    )
    checkout.run_make()
    output_text = checkout.run_python(
        "-c", NEW_STATUS_PROGRAM, RECORDED_STORE.root / "running/meta.json"
    )
    assert output_text.split() == ["True", "error"]


def test_make_fails_for_unmapped_wait_reason(checkout):
    with checkout.edit_definitions("meta") as definitions:
        add_member(definitions, "KnownWaitReason", "RateLimit", "reason", "rate_limit")
    error_text = checkout.run_failing_make()
    assert "'rate_limit' (RateLimit) is new. Add it to WAIT_TARGETS" in error_text
    assert "the `not` list of UnknownWaitReason" in error_text
    assert "The model RateLimit is new. Export it" in error_text


def test_make_fails_for_other_unmapped_enum_values(checkout):
    with checkout.edit_definitions("context") as definitions:
        add_member(definitions, "EntryKind", "Summary", "type", "Summary")
        definitions["TaintLevel"]["enum"].append("Secret")
    with checkout.edit_definitions("stages") as definitions:
        definitions["StageRunStatus"]["x-extensible-enum"].append("abandoned")
    error_text = checkout.run_failing_make()
    assert "'Summary' (Summary) is new. Add it to IS_SENT_AS_USER_MESSAGE" in error_text
    assert "'Secret' is new. Add it to TAINT_RANK" in error_text
    assert "'abandoned' is new. Add it to STAGE_HAS_ENDED" in error_text


def test_make_names_field_of_renamed_or_removed_key(checkout):
    with checkout.edit_definitions("meta") as definitions:
        keys = definitions["RunMeta"]["properties"]
        keys["heading"] = keys.pop("title")
        del keys["max_child_depth"]
    error_text = checkout.run_failing_make()
    assert "The field RunMetadata.title in" in error_text
    assert "The field TreePosition.max_child_depth in" in error_text


def test_make_fails_for_misspelled_field(checkout):
    checkout.edit_source("core/components.py", "    title_error: str", "    titel_error: str")
    assert "The field RunMetadata.titel_error in" in checkout.run_failing_make()


REGION_KEY_PROGRAM = """
import leviath_persistence as lp

store = lp.RunStore("runs")
agent = lp.start_agent("helper", "Help", ["plan"], run_id="run")
store.save(agent)
agent.window.region("task").priority = 3
store.save(agent)
*_, point = store.load_journal("run").points()
restored = lp.restore_agent(store.load("run"))
print(point.context.regions[0].priority, restored.window.region("task").priority)
"""


def test_region_key_maps_to_field_of_same_name(checkout):
    with checkout.edit_definitions("context") as definitions:
        definitions["RegionSnapshot"]["properties"]["priority"] = OPTIONAL_KEY
    field = "    priority: int | None = None\n"
    checkout.edit_source(
        "core/window.py", "    _last_snapshot: Region", field + "    _last_snapshot: Region"
    )
    checkout.run_make()
    assert checkout.run_python("-c", REGION_KEY_PROGRAM).split() == ["3", "3"]


def test_fixture_comparisons_pass_with_new_always_written_keys(checkout):
    models = {"meta": "RunMeta", "stages": "StageRecord", "context": "RegionSnapshot"}
    for schema, model in models.items():
        with checkout.edit_definitions(schema) as definitions:
            definitions[model]["properties"]["reasoning_tokens"] = ALWAYS_WRITTEN_KEY
    checkout.run_make()
    with_fixtures = "tests/models", "tests/codec", "tests/core", "tests/store/test_writing.py"
    assert " passed" in checkout.run_python("-m", "pytest", "--quiet", *with_fixtures)


def test_make_names_a_recorded_key_that_the_schemas_lack(checkout):
    recording = checkout.directory / "tests/fixtures/runs/0.7.0/running"
    shutil.copytree(RECORDED_STORE.root / "running", recording)
    meta = json.loads((recording / "meta.json").read_bytes())
    (recording / "meta.json").write_text(json.dumps(meta | {"priority": 3, "status": "asleep"}))
    error_text = checkout.run_failing_make()
    assert "at /priority in tests/fixtures/runs/0.7.0/running/meta.json" in error_text
    assert "A recorded value of 'status' no longer loads: 'asleep'" in error_text


def test_make_names_a_journal_key_that_the_schemas_lack(checkout):
    with checkout.edit_definitions("journal") as definitions:
        del definitions["ToolBatch"]["properties"]["stage_index"]
    assert "at /ToolBatch/stage_index in tests/fixtures/journals/" in checkout.run_failing_make()


def test_make_rejects_misuse_of_aliases_and_deprecated(checkout):
    with checkout.edit_definitions("meta") as definitions:
        keys = definitions["RunMeta"]["properties"]
        keys["workdir"]["deprecated"] = True
        keys["title"]["x-aliases"] = ["task"]
        keys["error"]["x-aliases"] = "failure"
    error_text = checkout.run_failing_make()
    assert "RunMeta.workdir is deprecated, so new files lack it" in error_text
    assert "RunMeta has 2 keys or aliases named 'task'" in error_text
    assert "`x-aliases` of RunMeta.error is 'failure'" in error_text


def test_make_names_the_line_that_uses_a_removed_enum_value(checkout):
    with checkout.edit_definitions("meta") as definitions:
        definitions["RunStatus"]["x-extensible-enum"].remove("starting")
    error_text = checkout.run_failing_make()
    assert re.search(r"core/status.py:\d+: AttributeError: .*STARTING", error_text)


def test_make_accepts_a_stage_status_that_is_listed_as_read_only(checkout):
    with checkout.edit_definitions("stages") as definitions:
        definitions["StageRunStatus"]["x-extensible-enum"].append("abandoned")
    row = "StageRunStatus.ABANDONED: True,"
    checkout.edit_source("core/status.py", "STAGE_HAS_ENDED = {", "STAGE_HAS_ENDED = {" + row)
    assert "No code writes the stage status 'abandoned'" in checkout.run_failing_make()
    checkout.edit_source("core/status.py", "] = set()", "] = {StageRunStatus.ABANDONED}")
    assert checkout.run_make() == ""
