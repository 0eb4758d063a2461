"""The table of a config's settings, with their types and help texts. Flags and YAML files are both read by it."""

import dataclasses
import functools
import operator
import typing
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import MISSING, dataclass
from typing import Any

import docstring_parser
import jsonargparse

from icfg.runtime.nested import Settings, map_texts
from icfg.runtime.paths import expand
from icfg.runtime.sections import LocalPath, ModelName, Section
from icfg.runtime.type_checks import mentions


@dataclass(frozen=True, eq=False)
class Flag:
    """One setting of a section, or of a registered entry."""

    name: str  # Dotted, as in `train.steps`.
    annotation: Any
    plain_type: Any  # The annotation, with `str` for `LocalPath` and `ModelName`.
    default: Any
    help: str
    group: str  # The heading under which --help lists it.

    def has_type(self, kind: Any) -> bool:
        return mentions(self.annotation, kind)


def flags_of(config_class: Any) -> list[Flag]:
    """List the settings of a config, of its sections, and of every entry that is registered by now."""
    flags = list(_fields(config_class, "", "General settings"))
    annotations = typing.get_type_hints(config_class)
    sections = {name: kind for name, kind in annotations.items() if hasattr(kind, "__dataclass_fields__")}
    for name, section in sections.items():
        possible = section.possible_choices() if issubclass(section, Section) else []
        for flag in _fields(section, f"{name}.", _summary(section)):
            names = [each.name for each in possible if f"{name}.{each.field}" == flag.name]
            flags.append(dataclasses.replace(flag, help=f"{flag.help} Choices: {', '.join(names)}.") if names else flag)
        for each in possible:
            flags += _fields(each.entry_class, f"{each.prefix}.", f"With {name}.{each.field} {each.name}")
    return flags


def add_flags(parser: jsonargparse.ArgumentParser, flags: Iterable[Flag]) -> None:
    """Give `parser` an option for each flag. Entries that have a setting of the same name share one option."""
    by_name: dict[str, list[Flag]] = {}
    for flag in flags:
        by_name.setdefault(flag.name, []).append(flag)
    groups: dict[str, Any] = {}
    for name, (first, *others) in by_name.items():
        if first.group not in groups:
            groups[first.group] = parser.add_argument_group(first.group)
        text = " ".join([first.help, *(f"{other.group}: {other.help} Default: {other.default}." for other in others)])
        groups[first.group].add_argument(
            f"--{name}",
            type=functools.reduce(operator.or_, (flag.plain_type for flag in others), first.plain_type),
            default=first.default,
            help=text.replace("%", "%%") or " ",
            metavar="VALUE",
        )


def with_full_paths(
    settings: Settings, flags: Sequence[Flag], reserved_names: Container[str], prefix: str = ""
) -> Settings:
    """Expand the paths among `settings`, and make them absolute. Hub names and `reserved_names` stay as they are."""
    result = dict(settings)
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict):
            result[key] = with_full_paths(value, flags, reserved_names, f"{name}.")
        elif any(flag.name == name and flag.has_type(LocalPath) for flag in flags):
            result[key] = map_texts(value, functools.partial(_full_path, name=name))
        elif any(flag.name == name and flag.has_type(ModelName) for flag in flags):
            result[key] = map_texts(value, functools.partial(_full_model_name, name=name, reserved=reserved_names))
    return result


def _full_path(value: str, name: str) -> str:
    return str(expand(value, name).absolute())


def _full_model_name(value: str, name: str, reserved: Container[str]) -> str:
    if value in reserved:
        return value
    path = expand(value, name)
    if path.exists():
        return str(path.absolute())
    return str(path) if "$" in value or value.startswith("~") else value


def _fields(settings_class: Any, prefix: str, group: str) -> Iterator[Flag]:
    annotations = typing.get_type_hints(settings_class, include_extras=True)
    plain_types = typing.get_type_hints(settings_class)
    documented = [argument for base in reversed(settings_class.__mro__) for argument in _docstring(base).params]
    texts = {argument.arg_name: argument.description or "" for argument in documented}
    for field in dataclasses.fields(settings_class):
        is_options = field.name == "options" and issubclass(settings_class, Section)
        if not is_options and not dataclasses.is_dataclass(annotations[field.name]):
            default = None if field.default is MISSING else field.default
            text = " ".join(texts.get(field.name, "").split())
            yield Flag(prefix + field.name, annotations[field.name], plain_types[field.name], default, text, group)


def _summary(settings_class: Any) -> str:
    return (_docstring(settings_class).short_description or settings_class.__name__).rstrip(".")


@functools.cache
def _docstring(settings_class: Any) -> docstring_parser.Docstring:
    text = settings_class.__doc__ if dataclasses.is_dataclass(settings_class) else ""
    return docstring_parser.parse(text or "", docstring_parser.DocstringStyle.GOOGLE)
