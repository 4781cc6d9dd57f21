"""What can be told about the user's function from its source, without running it."""

import ast
import os
import symtable
import warnings
from pathlib import Path

from harness import wording
from harness.scenario.spelling import quoted, suggestion

PARAMETERS = ("rank", "world_size", "device", "backend", "seed")

# With any of these, a module may hold names that its source does not show.
_MAKES_NAMES = {"globals", "locals", "vars", "exec", "setattr", "__getattr__", "__dict__", "modules", "*"}


def problem(written: str, name: str, folder: Path, same_python: bool) -> str | None:
    """`same_python`: the ranks run the Python that reads the file here, so its syntax can be judged."""
    path = folder / os.path.expanduser(written)
    if not os.path.isfile(path):
        neighbours = sorted(file.name for file in path.parent.glob("*.py")) if os.path.isdir(path.parent) else []
        hint = suggestion(path.name, neighbours, "files there") if neighbours else ""
        return f"there is no file {quoted(written)} (looked for {path}){hint}"
    try:
        source = path.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the ranks' logs will have them
            tree = ast.parse(source, written)
            symbols = symtable.symtable(ast.unparse(tree), written, "exec").get_symbols()
    except OSError as error:
        return f"{written} cannot be read: {error.strerror}"
    except SyntaxError as error:
        return f"{written}:{error.lineno or 1} is not valid Python: {error.msg}" if same_python else None
    except ValueError as error:
        return f"{written} is not valid Python: {error}"
    except RecursionError:
        return None

    functions = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    is_bound = any(
        symbol.get_name() == name and (symbol.is_local() or symbol.is_declared_global()) for symbol in symbols
    )
    if not is_bound and not _may_make_names(tree):
        hint = suggestion(name, [function.name for function in functions], "functions")
        return f"{written} has no function {quoted(name)}{hint}"
    definitions = [function for function in functions if function.name == name]
    if len(definitions) == 1 and not definitions[0].decorator_list and not _is_assigned(tree, name):
        return _signature_problem(definitions[0], written)
    return None


def _may_make_names(tree: ast.Module) -> bool:
    words = {getattr(node, field, None) for node in ast.walk(tree) for field in ("id", "attr", "name")}
    return bool(words & _MAKES_NAMES)


def _is_assigned(tree: ast.Module, name: str) -> bool:
    return any(
        isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Store) for node in ast.walk(tree)
    )


def _signature_problem(function: ast.FunctionDef | ast.AsyncFunctionDef, written: str) -> str | None:
    where = f"{function.name} at {written}:{function.lineno}"
    if isinstance(function, ast.AsyncFunctionDef):
        return f"{where} is async, so calling it would run nothing; use a plain def"
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    required = [
        *positional[: len(positional) - len(arguments.defaults)],
        *(one for one, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True) if default is None),
    ]
    if unknown := [one.arg for one in required if one.arg not in PARAMETERS]:
        offered = wording.listing(PARAMETERS, len(PARAMETERS))
        return f"{where} takes {quoted(unknown[0])}; it may take any of {offered}, by those names"
    return None
