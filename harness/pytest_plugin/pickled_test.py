"""Carries one test from pytest's process to its ranks: where its module is, its code, and its parameters."""

import ast
import base64
import importlib.util
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import pytest
from _pytest.assertion.rewrite import rewrite_asserts
from _pytest.mark import ParameterSet


@dataclass(frozen=True)
class ModuleLocation:
    name: str
    file: str | None
    package_path: list[str] | None


@dataclass(frozen=True)
class PickledTest:
    modules: list[ModuleLocation]  # the packages above the test's module, and then the module
    code: bytes  # of the module, with pytest's assertions
    names: list[str]  # of its classes, if any, and of the function
    parameters: dict[str, bytes | int]  # pickled, or else the index in `_parametrized_values`
    from_the_rank: list[str]
    path: list[str]
    cwd: str
    environment: dict[str, str | None]  # what has changed since the fork server started

    def packed(self) -> str:
        return base64.b64encode(pickle.dumps(self)).decode()

    @staticmethod
    def unpacked(text: str) -> "PickledTest":
        pickled: PickledTest = pickle.loads(base64.b64decode(text))
        return pickled

    def load(self) -> tuple[Callable[..., object], dict[str, Any]]:
        """In a rank: the test, and the values of its parameters."""
        sys.path[:] = self.path
        os.chdir(self.cwd)
        for name, value in self.environment.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        for package in self.modules[:-1]:
            if package.name not in sys.modules:
                _import(package)
        owners: list[Any] = [_import(self.modules[-1], self.code)]
        for name in self.names:
            owners.append(getattr(owners[-1], name))
        values = {
            name: list(_parametrized_values(owners))[value] if isinstance(value, int) else pickle.loads(value)
            for name, value in self.parameters.items()
        }
        return getattr(owners[-2]() if len(owners) > 2 else owners[0], self.names[-1]), values


def pack(
    item: pytest.Function, parameters: Mapping[str, Any], from_the_rank: list[str], inherited: Mapping[str, str]
) -> PickledTest:
    """`inherited` is the environment that the ranks start with."""
    module, classes = item.module, [node for node in item.listchain() if isinstance(node, pytest.Class)]
    owners = [module, *(node.obj for node in classes), item.function]
    parts = module.__name__.split(".")
    packages = filter(None, (sys.modules.get(".".join(parts[:length])) for length in range(1, len(parts))))
    return PickledTest(
        modules=[_location(one) for one in (*packages, module)],
        code=_compiled(module.__file__, item.config.getoption("assertmode") == "rewrite"),
        names=[*(node.name for node in classes), item.originalname],
        parameters={name: _pickled_parameter(name, value, owners) for name, value in parameters.items()},
        from_the_rank=from_the_rank,
        path=list(sys.path),
        cwd=os.getcwd(),
        environment={
            name: os.environ.get(name) for name in {*inherited, *os.environ} if inherited.get(name) != os.getenv(name)
        },
    )


def _location(module: ModuleType) -> ModuleLocation:
    package_path = list(module.__path__) if hasattr(module, "__path__") else None
    return ModuleLocation(module.__name__, getattr(module, "__file__", None), package_path)


@cache
def _compiled(file: str, rewrite: bool) -> bytes:
    source = Path(file).read_bytes()
    tree = ast.parse(source, file)
    if rewrite:
        rewrite_asserts(tree, source, file)
    return marshal.dumps(compile(tree, file, "exec", dont_inherit=True, optimize=0))


def _import(location: ModuleLocation, code: bytes | None = None) -> ModuleType:
    """By file, since under `--import-mode=importlib` a test module's name leads nowhere."""
    loader = SourceFileLoader(location.name, location.file) if location.file else None
    spec = ModuleSpec(location.name, loader, origin=location.file)
    spec.submodule_search_locations, spec.has_location = location.package_path, bool(location.file)
    module = sys.modules[location.name] = importlib.util.module_from_spec(spec)
    if code:
        exec(marshal.loads(code), vars(module))
    elif loader:
        loader.exec_module(module)
    return module


def _pickled_parameter(name: str, value: Any, owners: list[Any]) -> bytes | int:
    """By value where it can be: a list that is made at import may come out differently in a rank."""
    try:
        return pickle.dumps(value)
    except Exception as error:  # a lambda, most often
        for index, written in enumerate(_parametrized_values(owners)):
            if written is value:
                return index
        raise pytest.fail.Exception(
            f"@pytest.mark.ranks: the parameter {name} cannot be sent to the ranks ({error}). "
            "Use a value that can be pickled, or write it directly in @pytest.mark.parametrize.",
            pytrace=False,
        ) from None


def _parametrized_values(owners: list[Any]) -> Iterator[Any]:
    """All that the `parametrize` marks of a module, its classes and a function list."""
    for owner in owners:
        marks = getattr(owner, "pytestmark", [])
        for mark in marks if isinstance(marks, list | tuple) else [marks]:
            if mark.name != "parametrize":
                continue
            for row in mark.args[1] if len(mark.args) > 1 else mark.kwargs["argvalues"]:
                yield row
                columns = row.values if isinstance(row, ParameterSet) else row
                yield from columns if isinstance(columns, list | tuple) else ()
