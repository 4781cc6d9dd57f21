"""Puts the rewritten code of some files in place of their own. No bytecode of it is ever stored beside the source."""

import builtins
import marshal
import os
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import xxhash

from harness.evidence.assignment import Assignment
from harness.instruments.counters.rewriting import HANDLER, compile_rewritten
from harness.rank.patching import Function, Patch

_IMPORTING = Patch(
    "In the runs that reach a script's intervals, the files of its training loop are compiled with rewritten tests.",
    "importlib.machinery:SourceFileLoader.get_code",
    changes=True,
)
_rewritten: Callable[[str], CodeType | None] = lambda path: None  # noqa: E731


def compile_script(path: str) -> CodeType:
    return _rewritten(path) or compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)


def rewrite(files: Collection[str], handler: object, assignment: Assignment) -> None:
    """From now on, these files call the handler. That goes for the functions of those that are imported already."""
    global _rewritten

    def rewritten(path: str) -> CodeType | None:
        return _compiled(path, assignment) if assignment.locator.tidy(os.path.abspath(path)) in files else None

    def get_code(original: Function, loader: SourceFileLoader, name: str) -> Any:
        return rewritten(loader.path) or original(loader, name)

    _rewritten = rewritten
    setattr(builtins, HANDLER, handler)
    _IMPORTING.wrap(get_code)
    rewrite_imported(list(sys.modules.values()))


def rewrite_imported(modules: list[ModuleType]) -> None:
    for module in modules:
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and (code := _rewritten(path)):
            _replace_functions(vars(module), code)


def _compiled(path: str, assignment: Assignment) -> CodeType:
    """A large file takes half a second, so the ranks and runs of a job share the result."""
    source = Path(path).read_bytes()
    cached = Path(assignment.scratch, f"rewritten-{xxhash.xxh3_128_hexdigest(os.fsencode(path) + source)}")
    with suppress(OSError, EOFError):  # another rank may still be writing it
        code: CodeType = marshal.loads(cached.read_bytes())
        return code
    code = compile_rewritten(source, path, assignment.locator.display(path))
    with suppress(OSError), cached.open("xb") as file:
        file.write(marshal.dumps(code))
    return code


def _replace_functions(namespace: dict[str, Any], module_code: CodeType) -> None:
    new = {(code.co_name, code.co_firstlineno, code.co_freevars): code for code in _codes_in(module_code)}
    for function in _functions_in(list(namespace.values()), namespace["__name__"], set()):
        old = function.__code__
        if old.co_filename == module_code.co_filename and old.co_name != "<lambda>":
            function.__code__ = new.get((old.co_name, old.co_firstlineno, old.co_freevars), old)


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _codes_in(constant)


def _functions_in(values: list[Any], module: str, seen: set[int]) -> Iterator[FunctionType]:
    """Yields the functions among these values, in the module's classes, and inside decorators."""
    for value in values:
        if id(value) in seen:
            continue
        seen.add(id(value))
        kind, inner = type(value), list[Any]()
        if kind is FunctionType:
            yield value
            with suppress(ValueError):  # a cell is still empty
                inner = [vars(value).get("__wrapped__"), *(cell.cell_contents for cell in value.__closure__ or ())]
        elif issubclass(kind, type) and vars(value).get("__module__") == module:
            inner = list(vars(value).values())
        elif kind in (property, staticmethod, classmethod):
            inner = [value.fget if kind is property else value.__func__]
        yield from _functions_in(inner, module, seen)
