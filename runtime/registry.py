"""Registries: the dictionaries in which a config's names are looked up, and the loading of users' plugin files."""

import dataclasses
import importlib
import importlib.util
import inspect
import sys
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

from icfg.runtime.errors import require
from icfg.runtime.files import digest
from icfg.runtime.type_checks import mentions

Entry = TypeVar("Entry")
EntryClass = TypeVar("EntryClass", bound=type)


class Registry(Generic[Entry]):
    """The entries of one kind, such as the backbones, by name.

    An entry is a frozen dataclass that inherits from `protocol`. Its fields are its settings, and become flags.
    `built_in` names the modules that register the shipped entries. They are imported when the registry is first read.
    """

    def __init__(self, protocol: Any, built_in: Sequence[str] = ()) -> None:
        self._protocol, self._built_in = protocol, built_in
        self._entries: dict[str, type[Entry]] = {}
        self._replaceable: list[type[Entry]] = []

    @property
    def entries(self) -> dict[str, type[Entry]]:
        for module in self._built_in:
            importlib.import_module(module)
        return self._entries

    def register(self, name: str, replaceable: bool = False) -> Callable[[EntryClass], EntryClass]:
        """Return a class decorator that adds the class under `name`.

        A `replaceable` entry gives way to a plugin's of the same name. That is for names that were free in an earlier
        release, because stored runs may know a plugin by them.
        """

        def add(entry: EntryClass) -> EntryClass:
            if replaceable:
                self._replaceable.append(entry)
                self._entries.setdefault(name, entry)
                return entry
            self._check(name, entry)
            self._entries[name] = entry
            return entry

        return add

    def is_replaceable(self, name: str) -> bool:
        return self.entries.get(name) in self._replaceable

    def _check(self, name: str, entry: Any) -> None:
        """Refuse an incomplete entry now, and not when a run first needs the missing part."""
        require(name.replace("-", "_").isidentifier(), f"the name {name!r} may hold only letters, digits, _ and -")
        title = f"{entry.__name__}, registered as {name!r},"
        require(self._protocol in entry.__mro__, f"{title} must inherit from {self._protocol.__name__}")
        require(
            "__dataclass_params__" in vars(entry) and entry.__dataclass_params__.frozen,
            f"{title} needs @dataclass(frozen=True) below its register line",
        )
        attributes = inspect.get_annotations(self._protocol)
        missing = [*entry.__abstractmethods__, *(name for name in attributes if not hasattr(entry, name))]
        require(not missing, f"{title} must define {' and '.join(sorted(missing))}")
        for field in dataclasses.fields(entry):
            require(field.name not in attributes, f"{title} must set {field.name} without a type annotation")
            kind = typing.get_type_hints(entry)[field.name]
            require(not mentions(kind, Path), f"{title} must give {field.name} the type LocalPath, and not Path")
        earlier = self._entries.get(name, entry)  # A notebook may define the same class again.
        require(
            _origin(earlier) == _origin(entry) or earlier in self._replaceable,
            f"two classes are registered as {name!r}: {earlier.__name__} and {entry.__name__}; rename one",
        )


def _origin(entry: type) -> tuple[str, str]:
    """Return the file and the name of a class. One file may be imported as a plugin, and again by another plugin."""
    file = getattr(sys.modules.get(entry.__module__), "__file__", None)
    return str(Path(file).resolve()) if file else entry.__module__, entry.__qualname__


def import_plugin(path: Path) -> None:
    """Run a user's Python file, so that it registers its entries. A file that was imported before is left alone."""
    require(path.is_file() and path.suffix == ".py", f"the plugin {path} is not a Python file")
    path = path.resolve()
    name = f"icfg_plugin_{digest(str(path))}"
    if name in sys.modules:
        return
    specification = importlib.util.spec_from_file_location(name, path)
    assert specification and specification.loader
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # The file may import its neighbours, but they shadow no library.
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    try:
        specification.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
