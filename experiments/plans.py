"""The YAML files that describe a study or a sweep."""

from pathlib import Path
from typing import Any

from icfg.runtime import texts
from icfg.runtime.errors import UserError, require
from icfg.runtime.yaml_files import read_yaml
from icfg.training.config_files import find_config, parse_settings


def read_plan(
    name: str, kind: str, required: dict[str, type], optional: dict[str, type]
) -> tuple[Path, dict[str, Any]]:
    """Read a file or a shipped plan of this kind, and check its entries by name and type. Absent ones are empty."""
    path, types = find_config(name, kind), required | optional
    text = texts.decode(path.read_bytes(), path)
    try:
        plan = read_yaml(text)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    require(isinstance(plan, dict), f"{path} must hold {', '.join(types)}")
    for key in plan.keys() | required.keys():
        require(key in types, f"{path}: there is no entry {key}, only {', '.join(types)}")
        require(isinstance(plan.get(key), types[key]) and plan[key], f"{path}: {key} must be a {types[key].__name__}")
    return path, {key: plan.get(key, kind_of()) for key, kind_of in types.items()}


def settings_of(entry: Any, origin: str) -> dict[str, Any]:
    """Check an entry of a plan as a config file is checked."""
    return parse_settings(entry, origin) if entry else {}


def require_own_files(record: Path, *names: str) -> None:
    """Refuse to overwrite these files beside `record`. It is written first, so without it they are not ours."""
    for path in map(record.with_name, names):
        require(record.exists() or not path.exists(), f"{path} would be overwritten; choose another --out")


def markdown(header: list[str], rows: list[list[str]]) -> str:
    """Return a table. No cell can end its column or its row."""

    def escaped(cell: str) -> str:
        return " ".join(cell.splitlines()).replace("|", r"\|")

    return "".join(f"| {' | '.join(map(escaped, line))} |\n" for line in [header, ["---"] * len(header), *rows])
