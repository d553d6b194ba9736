"""`x-aliases`: `unpriced_calls` is also read as `unknown_calls`."""

import json
from functools import reduce
from operator import getitem

import pytest
from jsonschema import Draft202012Validator

import leviath_persistence as lp
from leviath_persistence.codec.audit import audit_document, find_unknown_keys
from leviath_persistence.codec.load import META, STAGES
from support import DUMP, LOAD, load_full_document

VISIT = "stages", (0, "visits", 0)
every_location = pytest.mark.parametrize(
    ("kind", "path"), [("meta", ()), ("stages", (0,)), VISIT], ids=["meta", "stage", "visit"]
)


def build_document(kind, path, **spellings):
    document = load_full_document(kind)
    json_object = reduce(getitem, path, document)
    del json_object["unpriced_calls"]
    json_object.update(spellings)
    return json.dumps(document).encode()


def get_load_fault(kind, data):
    with pytest.raises(lp.InvalidDocument) as caught:
        LOAD[kind](data)
    (fault,) = caught.value.faults
    return fault


@every_location
@pytest.mark.parametrize(
    "spellings", [{"unknown_calls": 37}, {"unknown_calls": 37, "unpriced_calls": 37}]
)
def test_alias_is_written_once_under_the_key_name(kind, path, spellings):
    model = LOAD[kind](build_document(kind, path, **spellings))
    expected_model = LOAD[kind](build_document(kind, path, unpriced_calls=37))
    assert model == expected_model
    assert DUMP[kind](model) == DUMP[kind](expected_model)


@every_location
@pytest.mark.parametrize("alias_value", [2, True, "1", None])
def test_load_rejects_spellings_with_different_values(kind, path, alias_value):
    data = build_document(kind, path, unpriced_calls=1, unknown_calls=alias_value)
    cause = "is an alias of 'unpriced_calls', and the two values differ"
    assert get_load_fault(kind, data) == lp.Fault.at((*path, "unknown_calls"), cause)


@every_location
@pytest.mark.parametrize("key", ["unpriced_calls", "unknown_calls"])
def test_error_names_the_key_as_the_file_spells_it(kind, path, key):
    fault = get_load_fault(kind, build_document(kind, path, **{key: -1}))
    assert fault.pointer == lp.Fault.at((*path, key), "").pointer


@every_location
@pytest.mark.parametrize("key", ["unpriced_calls", "unknown_calls"])
def test_exported_schema_validates_either_spelling(kind, path, key):
    validator = Draft202012Validator(lp.load_schema(kind))
    assert validator.is_valid(json.loads(build_document(kind, path, **{key: 1})))
    assert not validator.is_valid(json.loads(build_document(kind, path, **{key: -1})))


def test_exported_schema_requires_one_spelling_of_a_required_key():
    schema = lp.load_schema("stages")
    assert not Draft202012Validator(schema).is_valid(json.loads(build_document(*VISIT)))
    assert "x-aliases" not in json.dumps(schema)


def test_audit_reports_required_key_that_has_only_an_unreleased_alias():
    faults = audit_document(STAGES, build_document(*VISIT, unknown_calls=1))
    assert faults == [lp.Fault("/0/visits/0/unpriced_calls", "required key is missing")]


def test_audit_accepts_unreleased_alias_of_an_optional_key():
    assert audit_document(META, build_document("meta", (), unknown_calls=1)) == []


def test_second_spelling_is_not_an_unknown_key():
    data = build_document("meta", (), unpriced_calls=1, unknown_calls=1)
    assert find_unknown_keys(META, data) == []
