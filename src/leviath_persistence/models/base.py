"""The base class of the generated models.

Parsing a document preserves unknown keys and enum values, because a newer Leviath may have written
them. The constructor and `model_copy` reject them, because in Python code they are typos.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, get_args

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    SerializationInfo,
    ValidationError,
    field_serializer,
    model_validator,
)
from pydantic.fields import FieldInfo

from leviath_persistence.errors import Fault, InvalidDocument
from leviath_persistence.models.callback_url import serialize_url
from leviath_persistence.models.duplicate_keys import drop_computed_keys, merge_aliases
from leviath_persistence.models.enums import call_with_closed_enums
from leviath_persistence.models.frozen import FrozenDict, JsonValue, freeze_json
from leviath_persistence.models.secret import SECRET_KEYS, URL_KEYS
from leviath_persistence.models.validation_errors import collect_faults

T = TypeVar("T")
M = TypeVar("M", bound="Model")

_GENERATED_PACKAGE = "leviath_persistence.models.generated."


def validate_constructed(validate: Callable[..., T], value: Any, source: str) -> T:
    """Call the pydantic validator `validate` on a `value` that was constructed in Python."""
    try:
        return call_with_closed_enums(validate, value, extra="forbid", by_name=True)
    except ValidationError as error:
        faults = collect_faults(error, value)
    # `value` may contain instances of subclasses, whose added fields pydantic has just rejected.
    subclass_instances: list[Model] = []
    value = _convert_subclass_instances(value, subclass_instances)
    if subclass_instances:
        return validate_constructed(validate, value, source)
    # Raise outside the `except` block, so that pydantic's error, which holds the input, is not
    # chained.
    raise InvalidDocument(source, *faults)


def _drop_object_defaults(schema: dict[str, Any]) -> None:
    """Remove object defaults from a JSON Schema, because client generators cannot express them."""
    for key in schema.get("properties", {}).values():
        if isinstance(key.get("default"), dict):
            del key["default"]


if TYPE_CHECKING:
    _Validated = BaseModel
else:

    class _ValidatingConstructor(type(BaseModel)):
        # Only the constructor rejects unknown keys. pydantic would also call `__init__` during
        # parsing, so the check is in the metaclass.
        def __call__(cls, /, *arguments: Any, **fields: Any) -> Any:
            fields = cls.__tag__ | fields
            has_own_init = cls.__init__ is not BaseModel.__init__
            if arguments or has_own_init:
                return super().__call__(*arguments, **fields)
            return _construct_model(cls, fields)

    class _Validated(BaseModel, metaclass=_ValidatingConstructor):
        __pydantic_extra__: dict[str, JsonValue]


class Model(_Validated):
    """An immutable value. Parsing preserves unknown keys; the constructor rejects them."""

    # The codec caches a model's bytes in `_encoded`. Copies and pickles do not inherit them.
    __slots__ = ("_encoded",)
    __is_generated__: ClassVar[bool] = False
    """False for a user's subclass of a generated model."""
    __tag__: ClassVar[dict[str, str]] = {}
    """The discriminator key and value of a union member."""
    __aliases__: ClassVar[dict[str, list[str]]] = {}
    """The schema's `x-aliases`, by field name."""
    __deprecated_fields__: ClassVar[tuple[str, ...]] = ()

    model_config = ConfigDict(
        frozen=True,
        defer_build=True,
        extra="allow",
        allow_inf_nan=False,
        hide_input_in_errors=True,
        serialize_by_alias=True,
        json_schema_extra=_drop_object_defaults,
        revalidate_instances="subclass-instances",
        # With any constraint, pydantic decodes each string, and so rejects lone surrogates.
        str_min_length=0,
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        is_subclass_of_generated = any(_is_generated(base) for base in cls.__mro__[1:])
        cls.__is_generated__ = cls.__module__.startswith(_GENERATED_PACKAGE)
        if cls.__is_generated__:
            _apply_schema_keywords(cls)
        elif is_subclass_of_generated:
            cls._drop_computed_keys = model_validator(mode="after")(drop_computed_keys)  # type: ignore[attr-defined]

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        if cls.__is_generated__:
            # Defer only this class's own validator. FastAPI's adapters would inherit the setting,
            # and then emit a warning on first use.
            cls.model_config = cls.model_config | ConfigDict(defer_build=False)

    # A field serializer, because `serialize_as_any` bypasses the serializer of a type.
    @field_serializer(*URL_KEYS, check_fields=False, when_used="unless-none")
    def _redact_url(self, url: str, info: SerializationInfo) -> str:
        return serialize_url(url, info)

    @property
    def model_extra(self) -> Mapping[str, Any]:  # type: ignore[override]
        """The keys that the schema does not declare, as a read-only mapping."""
        return FrozenDict(self.__pydantic_extra__ or ())

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return a copy with `update` validated and applied. Unknown keys are preserved."""
        if update:
            validated = type(self)(**{**get_field_values(self), **update})
            update = {key: vars(validated)[key] for key in update}
        copy = super().model_copy(update=update, deep=deep)
        if update:
            for name in vars(copy).keys() - type(self).model_fields.keys():
                del vars(copy)[name]  # The value of a `cached_property` may be stale now.
        return copy

    def _normalize_fields(self) -> None:
        """Called on a model that was constructed in Python, before the caller receives it."""

    # pydantic's versions of these two methods skip validation, and would allow invalid models.
    @classmethod
    def model_construct(cls, _fields_set: set[str] | None = None, **values: Any) -> Self:
        return cls(**values)

    def copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:  # type: ignore[override]
        return self.model_copy(update=update, deep=deep)


def _construct_model(cls: type[M], fields: dict[str, Any]) -> M:
    model: M = validate_constructed(
        cls.__pydantic_validator__.validate_python, fields, cls.__name__
    )
    model._normalize_fields()
    return model


def get_field_values(model: Model) -> dict[str, Any]:
    """Return the values of the declared fields. The caller must not modify the result."""
    attributes = vars(model)
    if model.__is_generated__:
        return attributes
    return {name: attributes[name] for name in type(model).model_fields}  # No cached properties.


def build_model(cls: type[M], origin: Model | None, fields: dict[str, Any]) -> M:
    """Construct `cls` from `fields`, taking all other keys, even unknown ones, from `origin`.

    A deprecated key is ignored, unless `origin` has a value for it.
    """
    keys = fields if origin is None else get_field_values(origin) | fields
    for name in cls.__deprecated_fields__:
        if origin is None or not vars(origin)[name]:
            keys = {key: value for key, value in keys.items() if key != name}
    model = _construct_model(cls, keys)
    unknown_keys = None if origin is None else origin.__pydantic_extra__
    return cls.model_validate(vars(model) | unknown_keys) if unknown_keys else model


def copy_without_validation(model: M, **keys: Any) -> M:
    """Like `model_copy`, but without validation. `keys` must come from validated models."""
    return BaseModel.model_copy(model, update=keys)


def to_generated_model(value: object, cls: type[M], source: str) -> M:
    """Convert `value` to exactly `cls`. Fields that a subclass adds become unknown keys."""
    if type(value) is cls:
        return value
    faults = [Fault("", f"expected a {cls.__name__}, got {type(value).__name__}")]
    if isinstance(value, cls):
        try:
            keys = _dump_with_schema_keys(value, cls)
            return cls.model_validate(keys)
        except ValidationError as error:
            faults = collect_faults(error, keys)
        except ValueError as error:
            faults = [Fault("", f"{type(value).__name__} is not JSON serializable: {error}")]
    raise InvalidDocument(source, *faults)


def _dump_with_schema_keys(model: Model, generated_class: type[Model]) -> dict[str, Any]:
    """Dump an instance of a subclass, and undo any renaming of the keys that it inherits."""
    keys = model.model_dump(mode="json", by_alias=True)
    for name, field in generated_class.model_fields.items():
        subclass_key = type(model).model_fields[name].serialization_alias or name
        if subclass_key not in keys:
            continue
        dumped_value = keys.pop(subclass_key)
        subclass_instances: list[Model] = []
        value = _convert_subclass_instances(vars(model)[name], subclass_instances)
        is_dump_unusable = name in SECRET_KEYS or subclass_instances
        keys[field.serialization_alias or name] = value if is_dump_unusable else dumped_value
    return keys


def _apply_schema_keywords(cls: type[Model]) -> None:
    """Adjust a generated class before pydantic collects its fields."""
    for name, annotation in inspect.get_annotations(cls).items():
        default = vars(cls).get(name)
        if isinstance(default, list):
            setattr(cls, name, tuple(default))
        elif isinstance(default, dict):
            setattr(cls, name, freeze_json(default))

        for field in get_args(annotation):
            if not isinstance(field, FieldInfo):
                continue
            if field.json_schema_extra == {"x-default-only-in": "constructor"}:
                # If pydantic had the default, a dump with `exclude_defaults` would omit the tag.
                cls.__tag__ = {name: str(default)}
                delattr(cls, name)
            if field.deprecated:
                cls.__deprecated_fields__ += (name,)
            if isinstance(field.validation_alias, AliasChoices):
                _own_key, *aliases = map(str, field.validation_alias.choices)
                cls.__aliases__ = cls.__aliases__ | {name: aliases}
                cls.model_post_init = merge_aliases  # type: ignore[method-assign]


def _is_generated(cls: type) -> bool:
    return issubclass(cls, Model) and cls.__is_generated__


def _convert_subclass_instances(
    value: Any, converted_instances: list[Model], max_depth: int = 4
) -> Any:
    """Convert subclass instances to generated models, and list them in `converted_instances`."""
    if isinstance(value, Model) and not value.__is_generated__:
        converted_instances.append(value)
        generated = next(filter(_is_generated, type(value).__mro__))
        return to_generated_model(value, generated, type(value).__name__)
    if max_depth and type(value) is dict:
        return {
            key: _convert_subclass_instances(item, converted_instances, max_depth - 1)
            for key, item in value.items()
        }
    if max_depth and type(value) in (list, tuple):
        return [
            _convert_subclass_instances(item, converted_instances, max_depth - 1) for item in value
        ]
    return value
