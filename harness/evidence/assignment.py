"""What one rank process is started with."""

from harness.evidence.position import Locator
from harness.evidence.record import Record
from harness.evidence.spec import RunSpec, Setting


class Assignment(Record):
    spec: RunSpec
    setting: Setting
    rank: int
    node: int
    variables: dict[str, str]
    scratch: str  # the job's, on this node
    view_root: str | None = None
    dump_file: str  # for faulthandler

    @property
    def locator(self) -> Locator:
        return Locator(self.setting.cwd, self.view_root)
