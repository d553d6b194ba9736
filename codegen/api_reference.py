"""Render the public names, with their signatures and docstrings, as the API reference page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

PACKAGE = "leviath_persistence"
PUBLIC_MODULES = "", "postgres", "providers.anthropic", "providers.openai", "providers.responses"
_INTERNAL_MARKER = "Not public"
_MAX_LINE_LENGTH = 100

INTRODUCTION = """\
<!-- Generated from the docstrings by `make`. Do not edit. -->

# API reference

Every exception below is a `PersistenceError`. The generated models are in the
[field reference](fields.md).
"""


def _get_docstring(member: Any) -> str:
    return str(member.docstring.value) if member.docstring else ""


def _is_public(member: Any) -> bool:
    if member.name.startswith("_") or member.name == "model_config":
        return False
    return not _get_docstring(member).startswith(_INTERNAL_MARKER)


def _format_parameters(parameters: list[Any]) -> Iterator[str]:
    has_star = False
    for parameter in parameters:
        prefix = ""
        if parameter.kind is griffe.ParameterKind.var_positional:
            prefix = "*"
            has_star = True
        elif parameter.kind is griffe.ParameterKind.var_keyword:
            prefix = "**"
        elif parameter.kind is griffe.ParameterKind.keyword_only and not has_star:
            has_star = True
            yield "*"
        text = prefix + parameter.name
        if parameter.annotation is not None:
            text += f": {parameter.annotation}"
        if parameter.default is not None and not prefix:
            is_private = str(parameter.default).startswith("_")
            text += f" = {'...' if is_private else parameter.default}"
        yield text


def _format_signature(head: str, parameters: list[Any], tail: str = "") -> str:
    parameters = [item for item in parameters if item.name not in ("self", "cls")]
    items = list(_format_parameters(parameters))
    line = f"{head}({', '.join(items)}){tail}"
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    return f"{head}(\n" + "".join(f"    {item},\n" for item in items) + f"){tail}"


def _render_function(function: Any) -> str:
    keyword = "async def" if "async" in function.labels else "def"
    decorator = "@classmethod\n" if "classmethod" in function.labels else ""
    head = f"{decorator}{keyword} {function.name}"
    signatures = [
        _format_signature(head, list(variant.parameters), f" -> {variant.returns}")
        for variant in function.overloads or [function]
    ]
    return "```py\n" + "\n".join(signatures) + f"\n```\n\n{_get_docstring(function)}"


def _render_attribute(attribute: Any) -> str:
    annotation = f": {attribute.annotation}" if attribute.annotation else ""
    description = " ".join(_get_docstring(attribute).split())
    return f"- `{attribute.name}{annotation}` {description}".rstrip()


def _render_class(cls: Any) -> Iterator[str]:
    members = [member for member in cls.members.values() if not member.is_alias]
    if cls.bases and str(cls.bases[0]) == "Store":  # The stores' base class is internal.
        members += [member.final_target for member in cls.inherited_members.values()]
    internal_names = {member.name for member in members if not _is_public(member)}
    if "__init__" in cls.members:
        parameters = [
            item
            for item in cls.parameters
            if item.name not in internal_names and not str(item.annotation).startswith("InitVar")
        ]
        declaration = _format_signature(f"class {cls.name}", parameters)
    else:
        parameters = []
        declaration = f"class {cls.name}({', '.join(map(str, cls.bases))})"
    yield f"```py\n{declaration}\n```\n\n{_get_docstring(cls)}"

    parameter_names = {parameter.name for parameter in parameters}
    public_members = list(filter(_is_public, members))
    attributes = [
        _render_attribute(member)
        for member in public_members
        if member.is_attribute and (member.docstring or member.name not in parameter_names)
    ]
    if attributes:
        yield "\n".join(attributes)
    for member in public_members:
        if member.is_function:
            yield f"#### {cls.name}.{member.name}\n\n{_render_function(member)}"


def _render_module(module: Any) -> Iterator[str]:
    yield f"## {module.path}"
    model_links = []
    for name in module.exports:
        member = module.members[name]
        if member.is_alias and ".generated" in member.target_path:
            model_links.append(f"[`{name}`](fields.md#{name.lower()})")
            continue
        member = member.final_target if member.is_alias else member
        yield f"### {name}"
        yield from _render_class(member) if member.is_class else [_render_function(member)]
    if model_links:
        yield "### Generated models\n\n" + ",\n".join(model_links)


def render_api_reference(source_directory: Path) -> str:
    """The source is parsed, not imported, so this also works while it lags behind the schemas."""
    package = griffe.load(PACKAGE, search_paths=[source_directory], allow_inspection=False)
    blocks = [INTRODUCTION.rstrip()]
    for name in PUBLIC_MODULES:
        blocks += _render_module(package[name] if name else package)
    return "\n\n".join(block.rstrip() for block in blocks) + "\n"
