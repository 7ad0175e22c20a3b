"""Reads a model's settings, so that none is ignored in silence.

A subclass of `Settings` accounts for every key of one kind of document, in one of three ways:

- A key that we use is a field.
- A key that changes the result in a way that we lack is a field too, with a type such as `Literal[False]`.
- A key that cannot change the result matches a pattern in `HARMLESS`.

Any other key is named: in an error if the document holds nothing but settings, and otherwise in a warning.
"""

import fnmatch
import typing
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import pydantic
from pydantic.fields import FieldInfo

from meta_backend.errors import ModelFileError

KeyPath = tuple[str, ...]
_MOST_NAMED = 5


class Settings(pydantic.BaseModel, validate_by_name=True, allow_inf_nan=False):
    """The settings of a model, with one field for each key that is used or checked."""

    HARMLESS: ClassVar[tuple[str, ...]] = ()
    """Patterns for the keys that cannot change the result, such as "*_dropout". A nested key is "outer.inner"."""


S = TypeVar("S", bound=Settings)


def keys(*names: str, **constraints: Any) -> Any:
    """A field that takes its value from the first of `names` that the document has."""
    return pydantic.Field(validation_alias=pydantic.AliasChoices(*names), **constraints)


def read_settings(
    kind: type[S],
    document: Mapping[str, Any],
    source: object,
    *,
    defaults: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> S:
    """Check `document` against `kind`, and return its settings.

    `source` names the file in messages. `defaults` gives values, by field name, for what the document leaves out.
    An unknown key is an error if `strict`. That suits formats in which every key is a setting. Elsewhere it is a
    warning, because tools leave notes of their own in config.json, and the model's own library skips them too.
    """
    fields = {path: field for name, field in kind.model_fields.items() for path in _paths(name, field)}
    unknown = list(_unknown_keys(document, fields.keys(), kind.HARMLESS))
    if unknown and strict:
        raise ModelFileError(
            f"{source} has the unsupported setting {named(unknown)}, which may change the result; "
            "use another file of this model"
        )

    given = {}
    for (key, *inner), field in fields.items():
        # A null means "not set", unless it is one of the field's values.
        takes_null = not inner and type(None) in typing.get_args(field.annotation)
        if key in document and (document[key] is not None or takes_null):
            given[key] = document[key]
    try:
        settings = kind.model_validate({**(defaults or {}), **given})
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        place = tuple(map(str, fault["loc"]))  # it goes on into the value, and names the types of a union
        path = max((path for path in fields if place[: len(path)] == path), key=len, default=place)
        raise bad_setting(source, ".".join(path), fault["msg"]) from None

    if unknown:
        warnings.warn(f"{source} has the unknown setting {named(unknown)}, which is not used", stacklevel=2)
    return settings


def differing_keys(old: Mapping[str, Any], new: Mapping[str, Any], kind: type[Settings] = Settings) -> list[str]:
    """The keys at any depth whose values differ, but for those that `kind` knows to be harmless."""
    used = {path[0] for name, field in kind.model_fields.items() for path in _paths(name, field)}
    found = []
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if before == after or (key not in used and matches(key, kind.HARMLESS)):
            continue
        is_nested = isinstance(before, Mapping) and isinstance(after, Mapping)
        found += differing_keys(old[key], new[key], kind) if is_nested else [key]
    return found


def key_of(kind: type[Settings], field: str, document: Mapping[str, Any]) -> str:
    """What `document` calls a field of `kind`."""
    paths = list(_paths(field, kind.model_fields[field]))
    return ".".join(next((path for path in paths if path[0] in document), paths[0]))


def bad_setting(source: object, key: str, reason: str) -> ModelFileError:
    return ModelFileError(f"{source} has the bad or unsupported setting {key!r}: {reason}")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def named(names: list[str]) -> str:
    """The first few of `names`, for a message."""
    rest = len(names) - _MOST_NAMED
    return ", ".join(map(repr, names[:_MOST_NAMED])) + (f" and {rest} more" if rest > 0 else "")


def _paths(name: str, field: FieldInfo) -> Iterator[KeyPath]:
    """Where in a document the field's value may be."""
    alias = field.validation_alias or name
    for choice in alias.choices if isinstance(alias, pydantic.AliasChoices) else [alias]:
        yield tuple(map(str, choice.path)) if isinstance(choice, pydantic.AliasPath) else (choice,)


def _unknown_keys(
    document: Mapping[str, Any], used: Collection[KeyPath], harmless: Iterable[str], outer: KeyPath = ()
) -> Iterator[str]:
    for key, value in document.items():
        path = (*outer, str(key))
        if value is None or path in used or matches(".".join(path), harmless):
            continue
        is_entered = any(each[: len(path)] == path for each in used)
        if is_entered and isinstance(value, Mapping):
            yield from _unknown_keys(value, used, harmless, path)
        else:
            yield ".".join(path)
