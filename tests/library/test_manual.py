from pathlib import Path

import pytest

from harness import metrics, seeding, throughput

pytestmark = pytest.mark.slow

MANUAL = (Path(__file__).parents[2] / "docs" / "library.md").read_text(encoding="utf-8")


def test_each_example_runs_by_itself(observed):
    outcomes = [observed[f"example-{index}"] for index in range(MANUAL.count("```python"))]
    assert set(outcomes) == {"ok"}


def test_every_public_name_is_listed():
    assert [
        name for module in (metrics, seeding, throughput) for name in module.__all__ if f"`{name}`" not in MANUAL
    ] == []


def test_importing_is_safe_before_a_fork(observed):
    assert observed["import"] == {"effects": [], "new_threads": 0}
