"""Check that the hand-written code covers the current schemas."""

import json
import sys
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, get_args

import leviath_persistence as lp
from leviath_persistence.codec import audit
from leviath_persistence.core import status, text
from leviath_persistence.core.keys import get_keys_by_field
from leviath_persistence.journal import frames, replay
from leviath_persistence.models import generated, secret
from leviath_persistence.providers import media, neutral_request

ROOT = Path(__file__).resolve().parent.parent
DEFINITIONS = {
    name: definition
    for path in sorted(ROOT.glob("schemas/*.json"))
    for name, definition in json.loads(path.read_bytes())["$defs"].items()
}

COMPONENTS = {
    lp.RunMetadata: lp.RunMeta,
    lp.AgentState: lp.RunMeta,
    lp.TokenTotals: lp.RunMeta,
    lp.RunPosition: lp.RunMeta,
    lp.StageLedger: lp.RunMeta,
    lp.WorkClock: lp.RunMeta,
    lp.TreePosition: lp.RunMeta,
    lp.FinalOutput: lp.FinalOutputDescriptor,
    lp.ContextWindow: lp.ContextSnapshot,
    lp.Region: lp.RegionSnapshot,
}
"""The model that each component's fields are mapped to."""

SAVED_THROUGH_RUN_POSITION = lp.StageLedger, lp.WorkClock, lp.TreePosition


def _get_union_members(union: Any) -> tuple[type, ...]:
    return get_args(get_args(union)[0])


def _find_keys_of_type(*types: str) -> list[str]:
    """Return the keys with one of `types`.

    Keys outside `RunMeta` are qualified, and match no table.
    """
    return [
        key if name == "RunMeta" else f"{name}.{key}"
        for name, definition in DEFINITIONS.items()
        for key, node in definition.get("properties", {}).items()
        if any(f'/$defs/{type_name}"' in json.dumps(node) for type_name in types)
    ]


RECORD_KINDS = list(DEFINITIONS["JournalRecord"]["properties"])
TABLES = [  # The values, their noun, and the module and table that must cover them.
    (lp.RunStatus, "run status", status, "AGENT_STATUS_BY_RUN_STATUS"),
    (lp.StageRunStatus, "stage status", status, "STAGE_HAS_ENDED"),
    (_get_union_members(lp.KnownWaitReason), "wait reason", status, "WAIT_TARGETS"),
    (_get_union_members(lp.EntryKind), "entry kind", neutral_request, "IS_SENT_AS_USER_MESSAGE"),
    (lp.TaintLevel, "taint level", text, "TAINT_RANK"),
    (lp.Delivery, "delivery", media, "FORMS_ALLOWED"),
    (RECORD_KINDS, "record kind", frames, "IS_STEP"),
    (generated.RegionChange.model_fields, "region change", replay, "REGION_CHANGES"),
    (_find_keys_of_type("CallbackUrl"), "secret URL", secret, "URL_KEYS"),
    (_find_keys_of_type("CallbackUrl", "Secret"), "secret key", secret, "SECRET_KEYS"),
]


def _get_module_path(module_name: str) -> str:
    return Path(sys.modules[module_name].__file__ or "").relative_to(ROOT).as_posix()


def _format_value(value: Any) -> str:
    if isinstance(value, type):
        (tag,) = value.__tag__.values()
        return f"{tag!r} ({value.__name__})"
    return repr(str(value))


def find_unmapped_values() -> Iterator[str]:
    for values, noun, module, table_name in TABLES:
        table: Collection[Any] = getattr(module, table_name)
        location = f"{table_name} in {_get_module_path(module.__name__)}"
        for value in values:
            if value not in table:
                yield f"The {noun} {_format_value(value)} is new. Add it to {location}."
        for value in table:
            if value not in list(values):
                yield (
                    f"The schemas have no {noun} {_format_value(value)}. Remove it from {location}."
                )


def find_misclassified_wait_reasons() -> Iterator[str]:
    excluded = DEFINITIONS["UnknownWaitReason"]["properties"]["reason"]["not"]["enum"]
    known = [reason.__tag__["reason"] for reason in _get_union_members(lp.KnownWaitReason)]
    for value in sorted(set(known) ^ set(excluded)):
        yield (
            f"The wait reason {value!r} must be in both KnownWaitReason and the `not` list of "
            "UnknownWaitReason, in schemas/meta.schema.json."
        )


def find_unwritten_stage_statuses() -> Iterator[str]:
    written_statuses = set()
    for agent_status in lp.AgentStatus:
        ledger = lp.StageLedger(["previous", "current", "next"])
        for stage_name in ("previous", "current"):
            ledger.enter(stage_name, 0)
            ledger.reconcile(agent_status, 0, clock_runs=False)
        written_statuses.update(record.status for record in ledger.records)
    for stage_status in lp.StageRunStatus:
        if stage_status not in written_statuses | status.READ_ONLY_STAGE_STATUSES:
            yield (
                f"No code writes the stage status {_format_value(stage_status)}. In "
                f"{_get_module_path(status.__name__)}, map an AgentStatus to it in "
                "_STORED_STATUSES, or add it to READ_ONLY_STAGE_STATUSES."
            )


def find_released_aliases() -> Iterator[str]:
    for alias in audit.UNRELEASED_ALIASES:
        if alias not in audit.get_keys_by_alias():
            yield (
                f"The schemas have no alias {alias!r}. Remove it from UNRELEASED_ALIASES in "
                f"{_get_module_path(audit.__name__)}."
            )


def find_fields_without_key() -> Iterator[str]:
    for component, model in COMPONENTS.items():
        for name, key in get_keys_by_field(component).items():
            field = (
                f"The field {component.__name__}.{name} in {_get_module_path(component.__module__)}"
            )
            new_keys = [new_key for new_key, old in model.__aliases__.items() if key in old]
            if new_keys:
                yield (
                    f"{field} is saved as {key!r}, which is now an alias. Declare the field with "
                    f'field(..., metadata=saved_as("{new_keys[0]}")).'
                )
            elif key not in model.model_fields:
                yield (
                    f"{field} cannot be saved: {model.__name__} has no key {key!r}. Add that name "
                    'to the schema, as a key, a "deprecated" key or one of the "x-aliases". '
                    "For a field that is not to be saved, use field(..., metadata=NOT_SAVED)."
                )
            elif component in SAVED_THROUGH_RUN_POSITION:
                if key not in get_keys_by_field(lp.RunPosition).values():
                    yield f"{field} cannot be saved until RunPosition has a field for {key!r}."


def find_unexported_models() -> Iterator[str]:
    """Journal and reply template models are exported only by `leviath_persistence.models`."""
    for name in generated.__all__:
        model = getattr(generated, name)
        if isinstance(model, type) and name not in lp.__all__:
            if not model.__module__.endswith(("journal_schema", "reply_schema")):
                yield f"The model {name} is new. Export it from {_get_module_path(lp.__name__)}."


def save_trial_run() -> None:
    """Exercise the keys that belong to no field, which the code computes and passes by name."""
    with tempfile.TemporaryDirectory() as directory:
        _save_sample_run(lp.RunStore(directory))


def _save_sample_run(store: lp.RunStore) -> None:
    agent = lp.start_agent("trial", "Try", ["first", "second"], run_id="trial")
    store.save(agent)
    agent.add_user_message([store.attach("trial", b"text", "text/plain")])
    agent.record_call(provider="acme", model="big", prompt_tokens=1, cost_usd=1)
    agent.add_assistant_turn("", [lp.SerializedToolCall(id="c", name="ls", arguments={})])
    agent.add_tool_result("c", "ls", "")
    agent.enter_stage("second")
    agent.finish("Done.")
    store.save(agent)
    store.save(lp.restore_agent(store.load("trial")))
    store.fork("trial", at=1)


def find_errors() -> list[str]:
    errors = [
        *find_unmapped_values(),
        *find_misclassified_wait_reasons(),
        *find_released_aliases(),
        *find_fields_without_key(),
        *find_unexported_models(),
    ]
    # This check runs the ledger, which needs every field's key.
    if not any(find_fields_without_key()):
        errors += find_unwritten_stage_statuses()
    return errors
