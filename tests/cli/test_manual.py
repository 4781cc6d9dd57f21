"""The manual's examples. Those of scenarios.md, library.md and pytest.md are run beside their subjects."""

import platform
import re
import shutil
from pathlib import Path

import pytest

from harness.checks import CHECKS

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[ROOT / page], re.DOTALL)


@pytest.fixture(autouse=True)
def clone(harness):
    for name in ("examples", "scenarios"):
        shutil.copytree(ROOT / name, name)


def test_the_readme_shows_the_real_failure(harness):
    (shown,) = blocks("README.md", "console")
    command, _, output = shown.partition("\n")
    ended = harness(command.removeprefix("$ harness "))
    assert ended.code == 1
    output = output.replace("your-machine", platform.node())
    assert output.replace("/home/you/distributed-harness", str(Path.cwd())) in ended.out


def test_the_readme_s_correct_script_and_scenario_pass(harness):
    Path("s.yaml").write_text(*blocks("README.md", "yaml"))
    for command in ("check examples/train.py", "s.yaml --job s-3 --set workload.steps=3"):
        assert (ended := harness(command)).code == 0, ended


@pytest.mark.parametrize(
    "page",
    [
        "checks",
        "parity",
        "backend-checks",
        "performance-checks",
        "containers",
        "workloads",
        "frameworks",
        "whole-run-checks",
        "hardware-checks",
    ],
)
def test_every_scenario_in_the_manual_is_valid(harness, page):
    shutil.copytree("examples/compare", ".", dirs_exist_ok=True)
    Path("train.py").touch()
    Path("my_checks.py").write_text(*blocks("docs/backend-checks.md", "python"))
    for example in blocks(f"docs/{page}.md", "yaml"):
        Path("s.yaml").write_text(example)
        assert (ended := harness("list s.yaml")).code == 0, ended


def test_every_shipped_scenario_is_valid(harness):
    assert (ended := harness("list scenarios examples/cluster examples/containers")).code == 0, ended


def test_every_check_is_listed():
    assert [name for name in CHECKS if f"[`{name}`](" not in PAGES[ROOT / "docs/checks.md"]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / path).resolve() if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
