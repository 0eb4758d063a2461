"""Digests of plugins' code. Stored results carry them, so that one from before an edit is noticed."""

import ast
import inspect
import sysconfig
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from icfg.runtime.files import digest
from icfg.runtime.sections import Section

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


def code_digest(value: object) -> str | None:
    """Return a digest of a function's code, or of the code of an object's classes. It is None if no plugin has any.

    It covers what the code uses from its own file, but not comments, docstrings or layout. The code of icfg and of
    installed libraries is left out, so that an upgrade makes no stored result stale.
    """
    definitions: Any = [value] if inspect.isroutine(value) else type(value).__mro__
    sources: list[str] = []
    for definition in definitions:
        with suppress(OSError, TypeError, SyntaxError):  # A built-in class or a notebook's cell has no source file.
            is_ours = (definition.__module__ or "").startswith("icfg.")
            if not is_ours and not inspect.getfile(definition).startswith(_LIBRARY_FOLDERS):
                sources += sorted(_sources_used_by(definition))
    return digest(sources) if sources else None


def code_digests(*sections: Section) -> dict[str, str]:
    """Return the `code_digest` of each plugin's entry that these sections choose, by a name such as "model dit"."""
    digests = {}
    for section in sections:
        for chosen in section.choices():
            if chosen.entry_class and (found := code_digest(chosen.create(section.options))):
                digests[f"{chosen.section} {chosen.name}"] = found
    return digests


def _sources_used_by(definition: Any) -> Iterator[str]:
    """Yield the source of a class or function, and of the top-level definitions in its file that it uses."""
    whole_file, _ = inspect.findsource(definition)
    unused = {statement: _defined_names(statement) for statement in ast.parse("".join(whole_file)).body}
    waiting: list[ast.AST] = [ast.parse(textwrap.dedent(inspect.getsource(definition)))]
    while waiting:
        node = waiting.pop()
        yield ast.unparse(_WithoutDocstrings().visit(node))
        named = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}
        for statement in [statement for statement, names in unused.items() if names & named]:
            waiting.append(statement)
            del unused[statement]


def _defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign | ast.AnnAssign):
        return {
            each.id for each in ast.walk(statement) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)
        }
    return set()


class _WithoutDocstrings(ast.NodeTransformer):
    """Removes every statement that is only a constant, as a docstring is."""

    def visit_Expr(self, node: ast.Expr) -> ast.Expr | None:
        return None if isinstance(node.value, ast.Constant) else node
