"""The pytest plugin: `--scenarios PATH` and `@pytest.mark.ranks(2, 4)`.

pytest loads this module in every project of the environment, so each hook imports the rest only once it is needed.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import pytest

__all__: list[str] = []

_OPTION = "--scenarios"
_MARK = "ranks"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("harness", "distributed PyTorch validation")
    group.addoption(
        _OPTION,
        action="append",
        default=[],
        dest="harness_scenarios",
        metavar="PATH",
        help="Run each job of this YAML scenario file, or folder of them, as a test. May be repeated.",
    )
    group.addoption(
        "--harness-strict", action="store_true", help="Fail a scenario's test if one of its checks gives a warning."
    )
    group.addoption(
        "--harness-accept",
        action="append",
        default=[],
        metavar="CHECK:CODE",
        help="Report this problem of a scenario, but do not fail because of it. "
        "The output shows each problem's CHECK:CODE in brackets. May be repeated.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "ranks(*world_sizes, backend='gloo', timeout='2m', ...): run the test on that many ranks, in a process group.",
    )
    if paths := config.getoption("harness_scenarios"):
        from harness.pytest_plugin import scenarios

        scenarios.find(config, paths)
        # From `addopts` it adds to the usual tests; typed, it stands for them as a path would.
        is_typed = any(str(word).partition("=")[0] == _OPTION for word in config.invocation_params.args)
        has_paths = config.args_source == pytest.Config.ArgsSource.ARGS
        config.args = list(dict.fromkeys([*(config.args if has_paths or not is_typed else []), *paths]))


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not parent.config.getoption("harness_scenarios"):
        return None
    from harness.pytest_plugin import scenarios

    return scenarios.collect(file_path, parent)


def pytest_collectstart(collector: pytest.Collector) -> None:
    """The fork server and a test module each take seconds to import torch, so let them do it side by side."""
    if not isinstance(collector, pytest.Module):
        return
    option = collector.config.option
    if option.collectonly or option.keyword or option.markexpr or hasattr(collector.config, "workerinput"):
        return  # the marked tests may never run in this process
    with suppress(OSError):
        if b"@pytest.mark.ranks" in collector.path.read_bytes():
            from harness.pytest_plugin import marked_tests

            marked_tests.warm_up(collector.config)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if mark := metafunc.definition.get_closest_marker(_MARK):
        from harness.pytest_plugin import marked_tests

        marked_tests.parametrize(metafunc, mark)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if mark := item.get_closest_marker(_MARK):
        from harness.pytest_plugin import marked_tests

        marked_tests.accept(item, mark)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if not pyfuncitem.get_closest_marker(_MARK):
        return None
    from harness.pytest_plugin import marked_tests

    marked_tests.call(pyfuncitem)
    return True
