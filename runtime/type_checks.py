"""Checking settings against their annotations, so that those from Python are held to the same rules as flags."""

import dataclasses
import functools
import numbers
import os
import types
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from icfg.runtime.errors import UserError

_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text", types.NoneType: "null"}


def check_types(settings: Any, section: str = "") -> None:
    """Refuse a field of a frozen dataclass that does not fit its annotation. Call it first in `__post_init__`.

    Equivalent values become the plain ones that YAML and JSON can hold: a list becomes a tuple, a Path becomes text,
    and NumPy's and torch's scalars become Python's. Sections inside `settings` are checked too.
    """
    for field in dataclasses.fields(settings):
        name, value = f"{section}.{field.name}".lstrip("."), getattr(settings, field.name)
        kind = _annotations(settings.__class__)[field.name]
        try:
            object.__setattr__(settings, field.name, _as_kind(value, kind))
        except TypeError:
            raise UserError(f"{name} must be {_describe(kind)}, not {value!r:.80}") from None
        if dataclasses.is_dataclass(value):
            check_types(value, name)


@functools.cache
def _annotations(settings_class: Any) -> dict[str, Any]:
    return get_type_hints(settings_class)


def _as_kind(value: Any, kind: Any) -> Any:
    """Return the plain form of `value`. Raises TypeError if it is not of this kind."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "tolist"):
        value = value.tolist()
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        for option in options:
            try:
                return _as_kind(value, option)
            except TypeError:
                continue
        fits = False
    elif origin is tuple and isinstance(value, list | tuple):
        kinds = options[:1] * len(value) if options[-1] is ... else options
        if len(kinds) == len(value):
            return tuple(map(_as_kind, value, kinds))
        fits = False
    elif origin is Literal:
        fits = value in options
    elif kind in (int, float):
        fits = isinstance(value, numbers.Integral if kind is int else numbers.Real) and not isinstance(value, bool)
    else:
        fits = kind is Any or isinstance(value, origin or kind)
    if not fits:
        raise TypeError
    return value


def _describe(kind: Any) -> str:
    origin, options = get_origin(kind), get_args(kind)
    if origin in (Union, types.UnionType):
        return " or ".join(map(_describe, options))
    if origin is tuple:
        return f"a list{'' if options[-1] is ... else f' of {len(options)}'}, each {_describe(options[0])}"
    if origin is Literal:
        return f"one of {', '.join(map(str, options))}"
    return _NAMES.get(kind, f"a {getattr(kind, '__name__', kind)}")


def mentions(annotation: Any, kind: Any) -> bool:
    """Tell whether `kind` is the annotation or any part of it, as `int` is of `tuple[int, ...] | None`."""
    return annotation == kind or any(mentions(part, kind) for part in get_args(annotation))
