"""Nested dictionaries: merging, flattening and comparing them."""

from collections.abc import Callable, Mapping
from typing import Any

Settings = dict[str, Any]  # A config, or a part of one, as nested dictionaries.


def merged(*layers: Mapping[str, Any]) -> Settings:
    """Merge nested dictionaries. Where they disagree, the later one wins."""
    result: Settings = {}
    for layer in layers:
        for key, value in layer.items():
            result[key] = merged(result.get(key) or {}, value) if isinstance(value, Mapping) else value
    return result


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of a nested dictionary by their dotted names, such as `train.steps`."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, Mapping):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """Return one phrase for each value in which two nested dictionaries differ."""
    if isinstance(old, Mapping) and isinstance(new, Mapping):
        phrases = []
        for key in {**old, **new}:
            phrases += differences(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))
        return phrases
    old, new = (list(value) if isinstance(value, tuple) else value for value in (old, new))
    return [] if old == new else [f"{name}: {old} → {new}"]


def map_texts(value: Any, function: Callable[[str], str]) -> Any:
    """Apply `function` to every string in a value, however deep in dictionaries and lists it lies."""
    if isinstance(value, Mapping):
        return {key: map_texts(part, function) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [map_texts(part, function) for part in value]
    return function(value) if isinstance(value, str) else value
