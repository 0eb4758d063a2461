"""Config sections that choose registered entries by name, and hold those entries' own settings.

The settings of a single choice stand beside the section's own: `model: {backbone: uvit, width: 512}`. Where a list of
entries is chosen, each has a subsection: `loss: {terms: [denoising, repa], repa: {weight: 0.5}}`.

A section may name an entry that is not registered. So a run can be read, reported and exported without its plugins.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field
from typing import Annotated, Any, ClassVar, TypeVar

from icfg.runtime.errors import UserError, require
from icfg.runtime.nested import Settings, flattened, merged
from icfg.runtime.registry import Registry
from icfg.runtime.type_checks import check_types

T = TypeVar("T")

# Settings of these two types are made absolute when they are read, so that a run works from any directory.
LocalPath = Annotated[str, "a local path"]
ModelName = Annotated[str, "a local folder or a hub name"]


def choice(registry: Registry[Any], default: Any) -> Any:
    """Declare a field that names one entry of `registry`, or a tuple of them."""
    return field(default=default, metadata={"registry": registry})


def registries_of(section: Any) -> dict[str, Registry[Any]]:
    """Return the registry behind each field of a section, or of its class, that was declared with `choice`."""
    return {each.name: each.metadata["registry"] for each in dataclasses.fields(section) if each.metadata}


@dataclass(frozen=True)
class Choice:
    """One entry that a section's field can name."""

    section: str
    field: str
    name: str
    registry: Registry[Any]
    in_list: bool

    @property
    def entry_class(self) -> Any:
        """The registered class, or None if no such entry is registered."""
        return self.registry.entries.get(self.name)

    @property
    def prefix(self) -> str:
        """The dotted name under which the entry's settings stand."""
        return f"{self.section}.{self.name}" if self.in_list else self.section

    def option_names(self) -> list[str]:
        """Return the keys that the entry takes up in its section."""
        if self.in_list:
            return [self.name]
        return [each.name for each in dataclasses.fields(self.entry_class)] if self.entry_class else []

    def require_registered(self) -> None:
        require(
            self.entry_class,
            f"{self.section}.{self.field} must {'hold only' if self.in_list else 'be one of'} "
            f"{', '.join(self.registry.entries) or 'registered names'}, not {self.name!r}; "
            "if a plugin defines that, give --plugins FILE.py",
        )

    def create(self, options: Mapping[str, Any]) -> Any:
        """Make the entry from its section's options, and check the types of its settings."""
        self.require_registered()
        given = options.get(self.name, {}) if self.in_list else options
        require(isinstance(given, Mapping), f"{self.prefix} is a section, and needs a dictionary of its settings")
        fields = {each.name: each for each in dataclasses.fields(self.entry_class)}
        if self.in_list:
            for key in given:
                require(key in fields, f"there is no setting {self.prefix}.{key}")
        for key, each in fields.items():
            has_default = each.default is not MISSING or each.default_factory is not MISSING
            require(key in given or has_default, f"{self.name} needs the setting {self.prefix}.{key}")
        entry = self.entry_class(**{key: given[key] for key in fields if key in given})
        check_types(entry, self.prefix)
        return entry

    def as_options(self, settings: Settings) -> Settings:
        """Put the entry's settings where they stand in its section."""
        return {self.name: settings} if self.in_list and settings else settings


@dataclass(frozen=True)
class Section:
    """The base of the sections that have a `choice` field. A subclass that checks values calls this check first."""

    NAME: ClassVar[str]

    # The settings of the chosen entries, with their defaults filled in.
    options: Settings = field(default_factory=dict, kw_only=True, hash=False)

    def __post_init__(self) -> None:
        check_types(self, self.NAME)
        taken = {each.name for each in dataclasses.fields(self)}
        options: Settings = {}
        for chosen in self.choices():
            for key in chosen.option_names():
                require(key not in taken, f"{chosen.name} clashes with another use of the name {self.NAME}.{key}")
                taken.add(key)
            if chosen.entry_class:
                options |= chosen.as_options(stored_form(chosen.create(self.options)))

        names_unregistered_entry = not all(chosen.entry_class for chosen in self.choices())
        for key in self.options.keys() - options.keys():
            owners = self.owners_of(key)
            require(owners or names_unregistered_entry, f"there is no setting {self.NAME}.{key}")
            # A setting stays if its entry is unknown, or may yet be chosen. Otherwise another entry has been chosen.
            choice_is_open = any(getattr(self, owner.field) is None for owner in owners)
            if names_unregistered_entry or choice_is_open:
                options[key] = self.options[key]
        object.__setattr__(self, "options", options)

    def choices(self) -> list[Choice]:
        """Return the entries that this section names."""
        return self.choices_in(vars(self))

    @classmethod
    def choices_in(cls, settings: Mapping[str, Any]) -> list[Choice]:
        """Return the entries that some of this section's settings name, or leave at their defaults."""
        found = []
        for key, registry in registries_of(cls).items():
            value = settings.get(key, getattr(cls, key))
            if isinstance(value, list | tuple):
                found += [Choice(cls.NAME, key, name, registry, in_list=True) for name in dict.fromkeys(value)]
            elif value is not None:
                found.append(Choice(cls.NAME, key, value, registry, in_list=False))
        return found

    @classmethod
    def owners_of(cls, key: str) -> list[Choice]:
        """Return the registered entries that have a setting, or a subsection, of this name."""
        return [possible for possible in cls.possible_choices() if key in possible.option_names()]

    @classmethod
    def possible_choices(cls) -> list[Choice]:
        """Return every registered entry that a section of this class could name."""
        return [
            Choice(cls.NAME, key, name, registry, in_list=isinstance(getattr(cls, key), tuple))
            for key, registry in registries_of(cls).items()
            for name in registry.entries
        ]

    def entries(self, key: str) -> dict[str, Any]:
        """Make the entries that the field `key` names, by name."""
        return {chosen.name: chosen.create(self.options) for chosen in self.choices() if chosen.field == key}

    def entry(self, key: str) -> Any:
        """Make the one entry that the field `key` names."""
        return self.entries(key)[getattr(self, key)]

    @classmethod
    def overlay(cls, lower: Mapping[str, Any], upper: Mapping[str, Any], reset: bool = False) -> Settings:
        """Lay some of this section's settings over others, both in their stored form.

        If `upper` replaces an entry, the new one inherits the settings of the same names, unless `reset` is set.
        """
        result = merged(lower, cls._implied_choices(lower, upper), upper)
        before, after = cls.choices_in(lower), cls.choices_in(result)
        own_fields = {each.name for each in dataclasses.fields(cls)}
        still_claimed = {key for chosen in before if chosen in after for key in chosen.option_names()}
        for replaced in before:
            if replaced in after or (replaced.entry_class and not reset):
                continue
            stale = set(replaced.option_names())
            others_are_known = all(other.entry_class for other in before if other in after)
            if not replaced.entry_class and not replaced.in_list and others_are_known:
                stale = lower.keys() - own_fields - still_claimed  # An unknown entry's settings are all the rest.
            result = {key: value for key, value in result.items() if key not in stale or key in upper}
        return result

    @classmethod
    def _implied_choices(cls, lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, str]:
        """Giving an entry's `CHOSEN_BY` setting chooses that entry, and setting it to null takes the choice back."""
        implied = {}
        for possible in cls.possible_choices():
            setting = vars(possible.entry_class).get("CHOSEN_BY")  # A subclass does not inherit this.
            if setting not in upper:
                continue
            default = getattr(cls, possible.field)
            current = dataclasses.replace(possible, name=lower.get(possible.field, default))
            if upper[setting] is None and current == possible:
                implied[possible.field] = default
            elif upper[setting] and current.entry_class and setting not in current.option_names():
                implied[possible.field] = possible.name
        return implied


def stored_form(settings: Any) -> Any:
    """Return a config, or a part of one, as it reads back from JSON or YAML: as dictionaries and lists."""
    if dataclasses.is_dataclass(settings):
        values = {each.name: getattr(settings, each.name) for each in dataclasses.fields(settings)}
        options = values.pop("options") if isinstance(settings, Section) else {}
        return stored_form(values | options)
    if isinstance(settings, Mapping):
        return {key: stored_form(value) for key, value in settings.items()}
    if isinstance(settings, list | tuple):
        return [stored_form(value) for value in settings]
    return settings


def updated(settings: T, changes: Mapping[str, Any], name: str = "") -> T:
    """Return a copy of a frozen dataclass with `changes`, which are nested as its stored form is."""
    require(isinstance(changes, Mapping), f"{name} is a section, and needs a dictionary of its settings")
    if isinstance(settings, Section):
        return _updated_section(settings, changes)  # type: ignore[return-value]
    values = {}
    for key, value in changes.items():
        full_name = f"{name}.{key}".lstrip(".")
        require(key in vars(settings), f"there is no setting {full_name}")
        old = getattr(settings, key)
        values[key] = updated(old, value, full_name) if dataclasses.is_dataclass(old) else value
    return dataclasses.replace(settings, **values)  # type: ignore[type-var]


def _updated_section(section: Section, changes: Mapping[str, Any]) -> Section:
    # The section holds its entries' defaults too, which a new entry must not inherit.
    options = section.overlay(stored_form(section), changes, reset=True)
    own = {each.name: options.pop(each.name) for each in dataclasses.fields(section) if each.name != "options"}
    return dataclasses.replace(section, **own, options=options)


def require_registered(*sections: object) -> None:
    """Refuse a section that names an entry which is not registered. Anything that is not a section passes."""
    for section in sections:
        for chosen in section.choices() if isinstance(section, Section) else ():
            chosen.require_registered()


def unused_settings(changes: Mapping[str, Any], result: object) -> dict[str, Any]:
    """Return those of `changes` that `result` dropped, because they belong to an entry that it does not choose."""
    kept = flattened(stored_form(result))
    return {name: value for name, value in flattened(changes).items() if name not in kept and value is not None}


def require_used(changes: Mapping[str, Any], result: object) -> None:
    """Refuse `changes` that have had no effect on `result`."""
    for name in unused_settings(changes, result):
        raise UserError(f"{name} would have no effect, because it belongs to a part that is not chosen; see --help")


def settings_that_count(settings: Any, defaults: bool = False) -> Settings:
    """Return every setting that its class does not list as `HARMLESS`. With `defaults`, return their defaults."""
    harmless = {*getattr(settings, "HARMLESS", ())}
    counted: Settings = {}
    if isinstance(settings, Section):
        harmless.add("options")
        for chosen in settings.choices():
            if chosen.field not in harmless:
                counted |= chosen.as_options(settings_that_count(chosen.create(settings.options), defaults))
    for each in dataclasses.fields(settings):
        value = getattr(settings, each.name)
        if each.name in harmless:
            continue
        if dataclasses.is_dataclass(value):
            counted[each.name] = settings_that_count(value, defaults)
        elif not defaults:
            counted[each.name] = stored_form(value)
        elif each.default is not MISSING:
            counted[each.name] = stored_form(each.default)
    return counted
