"""The schemas, and their agreement with Leviath and with the models."""

import json
from functools import cache, reduce
from operator import getitem

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator, validators
from referencing import Registry, Resource

import leviath_persistence as lp
from leviath_persistence.codec.audit import audit_document
from leviath_persistence.codec.load import CONTEXT, META, STAGES
from releases import normalize_document
from strategies import json_values
from support import (
    ALL_RUNS,
    DUMP,
    LOAD,
    ROOT,
    dump_for_comparison,
    get_run_name,
    load_full_document,
    load_vectors,
)

SCHEMAS = {path.name: json.loads(path.read_bytes()) for path in ROOT.glob("schemas/*.json")}
DOCUMENT = {"meta": META, "context": CONTEXT, "stages": STAGES}

# JSON Schema calls 9.0 an integer. Leviath does not, so neither do the models.
_types = Draft202012Validator.TYPE_CHECKER.redefine("integer", lambda _, x: type(x) is int)
WholeIntegers = validators.extend(Draft202012Validator, type_checker=_types)


@cache
def get_standard_validator(kind):
    return Draft202012Validator(lp.load_schema(kind), registry=Registry())


@cache
def get_strict_validator(kind):
    return WholeIntegers(lp.load_schema(kind), registry=Registry())


def build_changed_document(kind, path, change):
    document = load_full_document(kind)
    parent = reduce(getitem, path[:-1], document)
    if change.get("remove"):
        del parent[path[-1]]
    else:
        parent[path[-1]] = change["set"]
    return document


def is_loadable(kind, document):
    try:
        LOAD[kind](json.dumps(document))
    except lp.InvalidDocument:
        return False
    return True


def iterate_paths(value, path=()):
    if isinstance(value, (dict, list)):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from iterate_paths(value[key], (*path, key))


@pytest.mark.parametrize("name", sorted(SCHEMAS))
def test_schemas_are_valid_and_documented(name):
    Draft202012Validator.check_schema(SCHEMAS[name])
    for definition in SCHEMAS[name]["$defs"].values():
        assert definition["description"]
        assert all(key["description"] for key in definition.get("properties", {}).values())


@pytest.mark.parametrize("run", ALL_RUNS, ids=get_run_name)
def test_recordings_validate_against_schemas(run):
    for kind in LOAD:
        get_standard_validator(kind).validate(json.loads((run / f"{kind}.json").read_bytes()))


@pytest.mark.parametrize("kind", LOAD)
def test_source_schemas_validate_without_export(kind):
    registry = Registry().with_resources(
        (name, Resource.from_contents(schema)) for name, schema in SCHEMAS.items()
    )
    validator = Draft202012Validator(SCHEMAS[f"{kind}.schema.json"], registry=registry)
    validator.validate(json.loads(DUMP[kind](LOAD[kind](load_full_document(kind)))))


@pytest.mark.parametrize("case", load_vectors("verdicts"))
def test_validation_results_match_leviath(case):
    kind, verdict = case["file"], case["verdict"]
    document = build_changed_document(kind, case["path"], case)
    assert get_standard_validator(kind).is_valid(document) == (verdict != "invalid")
    assert is_loadable(kind, document) == (verdict != "invalid")
    faults = audit_document(DOCUMENT[kind], json.dumps(document).encode())
    assert bool(faults) == (verdict != "valid")
    assert all(str(case["path"][-1]) in fault.pointer for fault in faults)
    if verdict == "unknown_word":
        assert dump_for_comparison(kind, LOAD[kind](json.dumps(document))) == normalize_document(
            kind, document
        )


JSON_PATHS = [(kind, path) for kind in LOAD for path in iterate_paths(load_full_document(kind))]
BOUNDARY_VALUES = [9.0, -1, 2**32, 2**63, 2**64, 10**400, "children", "Text", " Image/PNG ", "a/"]


@settings(max_examples=400)
@given(st.sampled_from(JSON_PATHS), st.sampled_from(BOUNDARY_VALUES) | json_values)
def test_schema_and_models_agree(place, value):
    kind, path = place
    document = build_changed_document(kind, path, {"set": value})
    # A schema cannot bound the numbers inside free-form JSON.
    free_form = {"arguments", "metadata", "schema"} & set(path) and value == 10**400
    assert is_loadable(kind, document) == (
        get_strict_validator(kind).is_valid(document) and not free_form
    )


OBJECTS = [
    (k, p) for k, p in JSON_PATHS if isinstance(reduce(getitem, p, load_full_document(k)), dict)
]


@given(
    st.sampled_from([("meta", ()), ("context", ()), *OBJECTS]).filter(
        lambda location: location[1][-1:] not in [("metadata",), ("region_tokens",)]
    ),
    st.sampled_from(["schema_", "_encoded", "model_config", "__class__", ""])
    | st.text().map("x-{}".format),
    json_values,
)
def test_unknown_keys_round_trip_at_any_depth(place, key, value):
    kind, path = place
    document = build_changed_document(kind, (*path, key), {"set": value})
    expected = normalize_document(kind, document)
    assert json.dumps(dump_for_comparison(kind, LOAD[kind](json.dumps(document)))) == json.dumps(
        expected
    )


def test_load_schema_rejects_unknown_name():
    with pytest.raises(lp.InvalidArgument, match=r"expected one of .*, got 'stage'"):
        lp.load_schema("stage")
