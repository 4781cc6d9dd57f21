"""`summary.md`, read by a real CommonMark parser (the one that rich brings)."""

from markdown_it import MarkdownIt
from report.sample_results import HOSTILE, failing, hostile_job, job, summary_of

from harness.report import markdown


def tokens(text):
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(text)
    return [token for block in blocks for token in block.children or [block]]


def test_failures_come_before_the_table_of_jobs():
    text = markdown.render(summary_of(*map(job, "abc"), job("d", failing(hint="Look at head."))))
    assert text.startswith("## harness: ❌ fail\n\n4 jobs: 1 failed, 3 passed")
    assert text.index("Look at head.") < text.index("| d | ❌ fail | replicas failed") < text.index("| a | ✅ pass")


def test_users_text_stays_text():
    for others in ([], [*map(job, "abc")]):
        parsed = tokens(markdown.render(summary_of(hostile_job(), *others, message=HOSTILE)))
        kinds = {token.type.removesuffix("_open").removesuffix("_close") for token in parsed}
        assert kinds <= {"heading", "paragraph", "text", "fence", "table", "thead", "tbody", "tr", "th", "td"}
        assert "h1" not in {token.tag for token in parsed}
        assert any("<b>x&y|`z`,:%" in token.content for token in parsed if token.type == "text")


def test_it_stays_under_githubs_limit():
    jobs = [job(f"{number}{'é' * 100}", failing(message=f"{number} " + "long " * 1000)) for number in range(5000)]
    text = markdown.render(summary_of(*jobs))
    assert 900_000 < len(text.encode()) < 2**20
    assert text.endswith("This summary is cut short; `report.html` has the rest.\n")
