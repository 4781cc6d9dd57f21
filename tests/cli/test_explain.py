import pytest


@pytest.mark.parametrize(
    "written",
    ["gradient_not_finite", "finite:gradient_not_finite", "[finite:gradient_not_finite]", "Gradient-Not-Finite"],
)
def test_a_code_is_explained_however_it_is_copied(harness, written):
    ended = harness(f"explain {written}")
    assert ended.code == 0
    assert ended.out.startswith("finite:gradient_not_finite: a failure (exit code 1)\n  Cause:  A step applied")
    assert "\n  Remedy: " in ended.out


def test_a_check_s_name_gives_all_its_codes(harness):
    assert harness("explain finite").out.count("Remedy:") == 4


def test_a_shared_code_is_found_under_any_check(harness):
    assert "exit code 3" in harness("explain parity:run_incomplete").out


@pytest.mark.parametrize(
    ("written", "remedy"),
    [
        ("gradient_not_finit", "did you mean gradient_not_finite?"),
        ("data:gradient_not_finite", "harness explain finite:gradient_not_finite"),
        ("finit:gradient_not_finite", "finite"),
        ("''", "copy it from the brackets"),
    ],
)
def test_an_unknown_code_gets_a_remedy(harness, written, remedy):
    ended = harness(f"explain {written}")
    assert (ended.code, ended.out, remedy in ended.err) == (2, "", True), ended
