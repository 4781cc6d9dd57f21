"""Reports the errors that NVML shows on the job's own GPUs."""

from collections.abc import Iterator
from typing import Any

from harness import wording
from harness.judging.base import Judgement, passed, skipped, unverified
from harness.judging.gpu_health import gpu_findings
from harness.live.judges import Judge
from harness.live.ranks import Rank, Ranks, numbers
from harness.results.verdict import Finding


class Hosts(Judge):
    check = "hosts"

    def __init__(self, ranks: Ranks) -> None:
        super().__init__(ranks)
        self._read: set[int] = set()
        self._found: list[Finding] = []

    def note_gpu(self, rank: Rank, gpu: dict[str, Any]) -> None:
        self._read.add(rank.number)
        self._found += gpu_findings(gpu, rank.hello.host, rank.number)

    def judge(self, now: float, is_over: bool) -> Iterator[Finding]:
        found, self._found = self._found, []
        yield from found

    def conclude(self) -> Judgement:
        if not (on_gpus := [rank for rank in self.ranks.values() if rank.facts.gpu_uuid]):
            return skipped("nothing_to_judge", "no rank trained on a GPU")
        if unread := numbers(rank for rank in on_gpus if rank.number not in self._read):
            hint = "A container needs the driver's `utility` capability. A MIG instance is not read."
            return unverified("no_nvml", f"NVML did not show the GPU of {wording.ranks(unread)}", hint)
        gpus = {rank.facts.gpu_uuid for rank in on_gpus}
        return passed(f"NVML reported no error on {wording.count(len(gpus), 'GPU')}")
