"""Reads the YAML of configs, studies and sweeps. It refuses what PyYAML would silently misread or could not handle."""

from typing import Any

import yaml

from icfg.runtime.errors import UserError, require

MAX_CHARACTERS = 250_000
MAX_DEPTH = 20
MAX_VALUES = 20_000  # Values are counted with aliases expanded. A sweep may list 2,000 cells one by one.
_TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep"


def read_yaml(text: str) -> Any:
    """Parse a YAML document. The error messages do not name the file, so the caller should add its name."""
    require(len(text) <= MAX_CHARACTERS, f"it has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}")
    try:
        root = yaml.compose(text, yaml.SafeLoader)
        _require_modest_size(root)
        _require_distinct_keys(root)
        return root and yaml.SafeLoader("").construct_document(root)
    except RecursionError:
        raise UserError(_TOO_DEEP) from None
    except (yaml.YAMLError, ValueError) as error:  # A date or number that Python cannot hold raises ValueError.
        raise UserError(str(error)) from None


def _require_modest_size(root: yaml.Node | None) -> None:
    """Refuse a document that nests too deeply or holds too many values.

    An alias counts as everything that it refers to, even if it refers to itself, because readers will see it that way.
    """
    pending = [(root, 0)]
    for _ in range(MAX_VALUES):
        node, depth = pending.pop()
        require(depth <= MAX_DEPTH, _TOO_DEEP)
        if isinstance(node, yaml.SequenceNode):
            pending += [(entry, depth + 1) for entry in node.value]
        elif isinstance(node, yaml.MappingNode):
            for key, value in node.value:
                pending += [(key, depth + 1), (value, depth + 1)]
        if not pending:
            return
    raise UserError(f"it holds more than {MAX_VALUES:,} values")


def _require_distinct_keys(node: yaml.Node | None, section: str = "") -> None:
    """Refuse a repeated key. PyYAML would silently let it replace the first one, which may hold a whole section."""
    if isinstance(node, yaml.SequenceNode):
        for entry in node.value:
            _require_distinct_keys(entry, section)
    elif isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            name = f"{section}{key.value}"
            require(name not in seen, f"{name} is given twice, again on line {key.start_mark.line + 1}")
            seen.add(name)
            _require_distinct_keys(value, f"{name}.")
