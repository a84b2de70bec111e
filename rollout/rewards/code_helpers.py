"""Completes a program with what it needs from the reply's other blocks of code.

A short text can keep Python's parser busy for hours, so this file runs in the sandbox, as a
program. It can import only the standard library.
"""

import ast
import builtins
import symtable
from collections.abc import Iterator
from contextlib import suppress

_DEFINITIONS = ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef
_DECLARATIONS = (*_DEFINITIONS, ast.Import, ast.ImportFrom, ast.Assign, ast.AnnAssign)


def completed(program: str, earlier: list[str], later: list[str], tested: list[str]) -> str:
    """Each name that is missing comes from the nearest block that binds it, earlier ones first.

    Nothing else of those blocks is taken, since they may be drafts or examples.
    """
    blocks = [_statements(block) for block in (*earlier, program, *later)]
    main = len(earlier)
    # Where nothing calls the program, a block that only declares things is a helper itself.
    if not tested and not _acts(blocks[main]):
        main = max((at for at in range(main, len(blocks)) if _acts(blocks[at])), default=main)
    sources = [ast.unparse(ast.Module(block, [])) for block in blocks]
    binds = [_read_and_bound([source])[1] for source in sources]
    others = [*reversed(range(main)), *range(main + 1, len(blocks))]
    known = binds[main] | {*dir(builtins)}.difference(tested)
    missing = (free_names([sources[main]]) | {*tested}) - known
    taken: set[ast.stmt] = set()
    while missing:
        name = min(missing)
        known.add(name)
        for node in next((_making(name, blocks[at]) for at in others if name in binds[at]), []):
            taken.add(node)
            missing |= free_names([ast.unparse(node)])
        missing -= known
    if not blocks[main] or (not taken and main == len(earlier)):
        return program
    whole = [node for block in blocks for node in block if node in taken] + blocks[main]
    whole.sort(key=lambda node: getattr(node, "module", "") != "__future__")
    return ast.unparse(ast.Module(whole, []))


def _statements(block: str) -> list[ast.stmt]:
    with suppress(SyntaxError, ValueError):
        compile(block, "<reply>", "exec")
        return ast.parse(block).body
    return []


def _acts(block: list[ast.stmt]) -> bool:
    acting = [node for node in block if not isinstance(node, _DECLARATIONS)]
    return any(isinstance(each, ast.Call) for node in acting for each in ast.walk(node))


def _making(name: str, block: list[ast.stmt]) -> list[ast.stmt]:
    """The statements that bind `name` and, if it is a variable, those that fill it."""
    found: list[ast.stmt] = []
    for node in block:
        read, bound = _read_and_bound([ast.unparse(node)])
        is_variable = bool(found) and isinstance(found[0], ast.Assign | ast.AnnAssign)
        may_fill = not isinstance(node, (*_DEFINITIONS, ast.Assert)) and "print" not in read
        parts = [each for each in ast.walk(node) if isinstance(each, ast.Attribute | ast.Subscript)]
        fills = may_fill and any(getattr(part.value, "id", "") == name for part in parts)
        if name in bound or (is_variable and fills):
            found.append(node)
    return found


def free_names(sources: list[str]) -> set[str]:
    """The global names that the sources read and never bind."""
    read, bound = _read_and_bound(sources)
    return read - bound


def _read_and_bound(sources: list[str]) -> tuple[set[str], set[str]]:
    tables = [symtable.symtable(source, "<code>", "exec") for source in sources]
    symbols = [each for table in tables for each in _symbols(table) if each.is_global()]
    read = {each.get_name() for each in symbols if each.is_referenced()}
    return read, {each.get_name() for each in symbols if each.is_assigned() or each.is_imported()}


def _symbols(table: symtable.SymbolTable) -> Iterator[symtable.Symbol]:
    yield from table.get_symbols()
    for child in table.get_children():
        yield from _symbols(child)


if __name__ == "__main__":
    print(completed(*ast.literal_eval(input())))
