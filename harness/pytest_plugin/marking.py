"""What `@pytest.mark.ranks(...)` asks for, and whether ranks can run the test that it marks."""

import inspect
from typing import Any, NoReturn

import pytest

from harness import wording
from harness.errors import UsageError
from harness.scenario import load_jobs
from harness.scenario.assembly import DEFAULT_WORLD_SIZE
from harness.scenario.job import Job
from harness.scenario.node import suggestion
from harness.scenario.options import Options

JOB = pytest.StashKey[Job]()
FROM_THE_RANK = ("rank", "world_size", "device")

_SIZE = "_harness_world_size"
_KEYWORDS = ("backend", "device", "seed", "determinism", "timeout", "env", "start", "allow_unverified")


def parametrize(metafunc: pytest.Metafunc, mark: pytest.Mark) -> None:
    sizes = [size for given in mark.args for size in (given if isinstance(given, list | tuple | range) else [given])]
    metafunc.fixturenames.append(_SIZE)
    metafunc.parametrize(_SIZE, sizes if mark.args else [DEFAULT_WORLD_SIZE], ids="{}ranks".format)


def accept(item: pytest.Item, mark: pytest.Mark) -> None:
    """Refuses before any fixture is set up. A marked test never runs in pytest's own process."""
    if not isinstance(item, pytest.Function) or _SIZE not in _parameters(item):
        _refuse("mark a function, or a method of a plain class, where it is defined; a unittest.TestCase is neither")
    function = inspect.unwrap(item.function)
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        _refuse("an async test cannot run on ranks; call asyncio.run in a plain function")
    _refuse_fixtures(item)
    for keyword in mark.kwargs:
        if keyword not in _KEYWORDS:
            _refuse(f"unknown keyword {keyword!r}{suggestion(keyword, _KEYWORDS, 'keywords')}")
    try:
        item.stash[JOB] = job_of(_parameters(item)[_SIZE], mark.kwargs)
    except UsageError as error:
        _refuse(str(error).removeprefix("scenario: "))


def job_of(world_size: Any, keywords: Any) -> Job:
    """The mark's keywords are scenario keys, so the scenario reader judges them."""
    scenario = {"determinism": "off", **keywords, "world_size": world_size, "checks": ["liveness"]}
    jobs = load_jobs([scenario], {"liveness": Options})
    if len(jobs) > 1:
        raise UsageError("a keyword takes one value, not a list; write a test for each")
    return jobs[0]


def arguments(item: pytest.Function) -> tuple[dict[str, Any], list[str]]:
    """The test's parameters, and the names of those that each rank fills in."""
    names, given = item._fixtureinfo.argnames, _parameters(item)
    return {name: given[name] for name in names if name in given}, [name for name in names if name not in given]


def _parameters(item: pytest.Function) -> dict[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def _refuse_fixtures(item: pytest.Function) -> None:
    definitions = item._fixtureinfo.name2fixturedefs
    fixtures = [name for mark in item.iter_markers("usefixtures") for name in mark.args]
    for name in item._fixtureinfo.argnames:
        if name in FROM_THE_RANK and name not in definitions:
            item.funcargs[name] = None  # or pytest would look for a fixture
        elif name not in definitions or definitions[name][-1].func.__name__ != "get_direct_param_fixture_func":
            fixtures.append(name)
    if fixtures:
        noun = "fixture" if len(fixtures) == 1 else "fixtures"
        _refuse(
            f"ranks cannot use the {noun} {wording.listing(fixtures)}, since fixtures live in pytest's own process.\n"
            f"A marked test takes its parameters, and {wording.listing(FROM_THE_RANK)} unless a fixture "
            "has that name. Make the value inside the test, or pass it with @pytest.mark.parametrize."
        )


def _refuse(problem: str) -> NoReturn:
    raise pytest.fail.Exception(f"@pytest.mark.ranks: {problem}", pytrace=False) from None
