"""The states of the random generators."""

from harness.evidence.instruments import Recorder
from harness.evidence.record import Kind


class RecordGenerators(Recorder):
    listener = "in_rank:GeneratorRecorder"


class Draws(Kind):
    """Digests of the states of random generators, by name."""

    before: dict[str, int] = {}
    after: dict[str, int] = {}  # only of those that were drawn from since they were last seeded
    in_step: list[str] = []  # drawn from in this step, apart from data loading


class Seeds(Kind):
    given: dict[str, int] = {}  # global generator -> a digest of its state right after it was last seeded
    at_first_step: dict[str, int] = {}  # the same, as it was when training began
    by_script: bool = False  # the script asked for seeding, and not merely a library on its own
