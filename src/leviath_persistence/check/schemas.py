"""Export of self-contained JSON Schemas that use only standard keywords."""

import json
from typing import Any, Literal, get_args

from leviath_persistence.errors import InvalidArgument

SchemaName = Literal["meta", "context", "stages", "journal", "webhook"]
Schema = dict[str, Any]

_TYPING_KEYWORDS = {"type", "$ref", "anyOf", "oneOf"}
_JSON_TYPES = "object", "array", "string", "number", "boolean", "null"


def _read_schema(file_name: str) -> Schema:
    from importlib.resources import files  # Imported lazily, because it is slow and rarely needed.

    text = files("leviath_persistence").joinpath("schemas", file_name).read_text("utf-8")
    schema: Schema = json.loads(text)
    return schema


class _SchemaBundle:
    """Collects and converts the definitions that a schema references."""

    def __init__(self) -> None:
        self.definitions: Schema = {}
        self._files: dict[str, Schema] = {}

    def export_node(self, node: Schema, file_name: str) -> Schema:
        """Return a copy of `node` for validators and code generators in other languages."""
        result = {key: value for key, value in node.items() if not key.startswith(("x-", "$defs"))}
        for key in result.keys() & {"items", "additionalProperties"}:
            result[key] = self.export_node(node[key], file_name)
        for key in result.keys() & {"anyOf", "oneOf"}:
            result[key] = [self.export_node(member, file_name) for member in node[key]]
        if "properties" in node:
            result["properties"] = {
                key: self.export_node(child, file_name) for key, child in node["properties"].items()
            }
            _expand_aliases(node, result)

        if "$ref" in node:
            reference = self._add_definition(result.pop("$ref"), file_name)
            is_root = "$id" in node
            if result and not is_root:
                # Generators duplicate a `$ref` that has sibling keywords under a new name.
                result["allOf"] = [{"$ref": reference}]
            else:
                result["$ref"] = reference
        elif not node.keys() & _TYPING_KEYWORDS:
            # Generators treat a schema without a type as an object.
            result["anyOf"] = [{"type": name} for name in _JSON_TYPES]
        if "not" in node:
            # TypeScript has no negated string type, and `string` would prevent narrowing by tag.
            result["not"] = {"anyOf": [node["not"], {"not": {"type": result.pop("type")}}]}
        return result

    def _add_definition(self, reference: str, from_file: str) -> str:
        """Add the definition that `reference` names, and return its reference within the bundle."""
        file_name = reference.partition("#")[0] or from_file
        name = reference.rpartition("/")[2]
        if name not in self.definitions:
            if file_name not in self._files:
                self._files[file_name] = _read_schema(file_name)
            source = self._files[file_name]["$defs"][name]
            self.definitions[name] = {}  # A placeholder, in case the definition is recursive.
            self.definitions[name] = self.export_node(source, file_name)
            if "x-extensible-enum" in source:
                self._split_open_enum(name, source["x-extensible-enum"])
        return f"#/$defs/{name}"

    def _split_open_enum(self, name: str, values: list[str]) -> None:
        """Convert an open enum to a union of its declared values and any other string."""
        definition = self.definitions[name]
        self.definitions[f"Known{name}"] = {
            "description": "The values that Leviath 0.6.4 declares.",
            "type": definition.pop("type"),
            "enum": values,
        }
        # TypeScript collapses a union of literals and `string` to `string`.
        others = {"allOf": [{"type": "string"}, {"anyOf": [{"not": {"enum": values}}]}]}
        definition["anyOf"] = [{"$ref": f"#/$defs/Known{name}"}, others]


def _expand_aliases(definition: Schema, exported: Schema) -> None:
    """Express the `x-aliases` of `definition` in `exported`, with standard keywords."""
    for key, node in definition["properties"].items():
        aliases = node.get("x-aliases", ())
        for alias in aliases:
            description = f"An alias of `{key}`. If both are present, they must be equal."
            exported["properties"][alias] = exported["properties"][key] | {
                "description": description
            }
            exported["properties"][alias].pop("default", None)
        if aliases and key in definition.get("required", ()):
            exported["required"] = [name for name in exported["required"] if name != key]
            # Code generators ignore `not`. With a bare `anyOf` they would lose the object's type.
            lacks_all = {"properties": dict.fromkeys([key, *aliases], False)}
            exported.setdefault("not", {"anyOf": []})["anyOf"].append(lacks_all)


def load_schema(name: SchemaName) -> dict[str, Any]:
    """Return a self-contained JSON Schema (2020-12).

    Raises `InvalidArgument` for an unknown `name`.
    """
    if name not in get_args(SchemaName):
        raise InvalidArgument(f"name: expected one of {get_args(SchemaName)}, got {name!r}")
    file_name = f"{name}.schema.json"
    bundle = _SchemaBundle()
    schema = bundle.export_node(_read_schema(file_name), file_name)
    # Generators name the root type after the title.
    schema["title"] = schema["$ref"].rpartition("/")[2] if "$ref" in schema else "StageRecords"
    return schema | {"$defs": bundle.definitions}
