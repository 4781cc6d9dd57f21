from xml.etree import ElementTree

import pytest
from report.sample_results import HOSTILE, failing, hostile_job, job, passing, undecided, write


def junit(out, *jobs, **options):
    return ElementTree.parse(write(out, *jobs, **options) / "junit.xml").getroot()


def test_a_suite_for_each_job_and_a_case_for_each_check(tmp_path):
    mixed = job("b", passing("liveness"), failing(hint="Look at head."), undecided(), passing("data", status="skip"))
    root = junit(tmp_path, job("a"), mixed)
    assert [root.get(name) for name in ("tests", "failures", "errors", "skipped")] == ["5", "1", "1", "1"]
    outcomes = {case.get("name"): case[0].tag for case in root.find("testsuite[@name='b']").iter("testcase")}
    assert outcomes == {"liveness": "system-out", "replicas": "failure", "parity": "error", "data": "skipped"}
    assert (
        root.find(".//failure").text
        == "ranks 0 and 1 differ from step 3 [replicas:differs]\nLook at head.\nRerun: harness a.yaml"
    )


def test_it_is_valid_whatever_a_script_printed(tmp_path):
    root = junit(tmp_path, hostile_job(), logs={1: bytes(range(256))}, message=HOSTILE, exit_code=130)
    assert root.find("testsuite").get("name") == "<b>x&y|`z`,:%"
    assert "<script>document.title='owned'</script>" in root.find(".//failure").text
    assert r"\xfe\xff" in root.find("testsuite/system-out").text


@pytest.mark.parametrize(
    ("jobs", "fields", "is_red"),
    [
        ([job()], {}, False),
        ([job("a", undecided(), allow_unverified=True)], {}, False),
        ([job("a", failing().model_copy(update={"expected_failure": True}), status="pass")], {}, False),
        ([job("a", undecided())], {}, True),
        ([job(status="unverified", message="The ranks used gloo.")], {}, True),
        ([job(status="fail", message="It was expected to fail.")], {}, True),
        ([job("a", passing(status="skip"))], {}, True),
        ([job()], {"exit_code": 143, "message": "Interrupted by SIGTERM."}, True),
        ([], {}, True),
    ],
)
def test_it_is_red_exactly_when_the_exit_code_is_not_0(tmp_path, jobs, fields, is_red):
    root = junit(tmp_path, *jobs, **fields)
    assert (root.get("failures") != "0" or root.get("errors") != "0") == is_red
