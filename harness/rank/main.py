"""One rank, from its fork to its last word."""

import os
import re
import threading
import warnings
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import torch

from harness import seeding
from harness.errors import Unverified
from harness.evidence.assignment import Assignment
from harness.evidence.position import Position
from harness.evidence.run import Ended, Started, ThreadRaised
from harness.evidence.spec import Probe, Spawning, Training
from harness.rank import environment, failures, lightning_fabric, process, programs, protection
from harness.rank.channel import Channel
from harness.rank.context import Park
from harness.rank.groups import Groups
from harness.rank.hooks.observer import Observer
from harness.rank.interventions import hardware_faults
from harness.rank.patching import Function, wrap
from harness.rank.spawning import starts
from harness.rank.spawning.line import Line
from harness.rank.spawning.parent import Parent
from harness.rank.spawning.waiting import WaitingRank
from harness.rank.watcher import Watcher
from harness.torch_compat import MissingName

_NONDETERMINISTIC = re.compile(r"(.*?) does not have a deterministic implementation")


def rank_main(assignment: Assignment, events: int, output: int, *descriptors: int) -> NoReturn:
    """The descriptors are the view's namespaces, and then the lines that a spawning script needs."""
    process.begin(assignment, output)
    channel, spec = Channel(events), assignment.spec
    count = len(descriptors) - assignment.lines
    if assignment.view:
        try:
            protection.enter(assignment, assignment.view, descriptors[:count], channel)
        except OSError as error:
            hint = "Set HARNESS_PROTECTION=landlock, or none, to run with less protection."
            channel.give_up("not_protected", f"a rank could not enter the view of your files: {error}", hint)
    if spec.spawning:
        starts.forget_torchrun(kept=assignment.setting.env)
    if not spec.has_parent:
        _Rank(assignment, channel).live()
    assert isinstance(spec.program, Training)
    own, *of_parent = map(Line, descriptors[count:])
    if of_parent and not os.fork():
        own.connection.close()
        Parent(assignment, channel, of_parent, _live_in_fork).run(spec.program)
    for line in of_parent:
        line.connection.close()
    waiting = WaitingRank(assignment, channel, own)
    _Rank(assignment, channel, work=waiting.wait()).live(waiting.finish)


def _live_in_fork(assignment: Assignment, channel: Channel, groups: Groups, work: Callable[[], None]) -> NoReturn:
    groups.serve(assignment, channel)  # the script may have imported the parent's wrappers by name
    _Rank(assignment, channel, work, groups).live()


class _Rank:
    def __init__(
        self,
        assignment: Assignment,
        channel: Channel,
        work: Callable[[], None] | None = None,
        groups: Groups | None = None,
    ) -> None:
        """`work` is that of a process which the script started. Without it, the rank runs the whole program."""
        self._assignment, self._channel, self._work = assignment, channel, work
        self._groups = groups or Groups(assignment, channel)
        self._device = torch.device("cpu")
        self._mode = seeding.Determinism(**assignment.setting.determinism.model_dump())
        self._observer: Observer | None = None
        self._nondeterministic_ops: set[str] = set()

    def live(self, before_exit: Callable[[], None] = lambda: None) -> NoReturn:
        Watcher(self._assignment, self._channel, self._groups, self._activity, self._training_thread).start()
        try:
            self._set_up()
            self._run()
        except Park:
            self._park()
        except Unverified as problem:
            self._channel.give_up(problem.reason, problem.message, problem.hint)
        except MissingName as missing:
            self._channel.give_up("missing_torch_name", str(missing))
        except BaseException as error:
            if failure := failures.report(self._assignment, error):
                self._fail(failure)
        process.wind_down()
        if self._channel.in_rank:
            self._channel.send(self._last_word("finished"))
            before_exit()
        process.leave(0)

    def _set_up(self) -> None:
        setting = self._assignment.setting
        program = self._assignment.spec.program
        if self._mode.mode != "off" or self._mode.launch_blocking:  # `off` leaves the user's own variables alone
            seeding.set_determinism(self._mode)
        if setting.device == "cuda":
            if gpu := os.environ.get("HARNESS_GPU"):
                environment.show_only_gpu(int(gpu))
            # As under torchrun, a script chooses its GPU itself, and CUDA has not started before it does.
            self._device = torch.device("cuda")
            if not (isinstance(program, Training) and program.is_user_script):
                index = int(self._assignment.variables["LOCAL_RANK"]) % torch.cuda.device_count()
                torch.cuda.set_device(index)
                self._device = torch.device("cuda", index)
        if self._mode.mode == "warn":
            wrap(warnings, "_showwarnmsg", self._note_warning)
        self._use(self._device)
        self._groups.install()
        hardware_faults.install(self._assignment, self._channel)

    def _use(self, device: torch.device) -> None:
        self._device = device
        if device.index is not None and self._mode.mode == "fast":
            seeding.set_determinism(self._mode)  # again, for this GPU's L2 fetch granularity
        self._channel.send(Started(environment=environment.describe(device)))

    def _run(self) -> None:
        program = self._assignment.spec.program
        if isinstance(program, Probe):
            programs.run_probe(self._assignment, program, self._device, self._channel)
            return
        self._observer = Observer(
            self._assignment, program, self._device, self._channel, self._groups, self._park, self._use
        )
        self._prepare_for(program)
        if self._work:
            programs.run_as_started(self._work)
            if program.spawning and not (self._groups.has_joined or self._observer.has_stepped):
                starts.notice_helper(self._channel, program.spawning)
        else:
            programs.run_as_main(self._assignment, program, self._channel)

    def _prepare_for(self, program: Training) -> None:
        if program.is_user_script:
            wrap(threading, "excepthook", self._note_dead_thread)
            process.keep_descriptors_open()
            lightning_fabric.accept_arguments()
            if not program.spawning and not program.starts_helpers:
                starts.on_start(Spawning(), self._start_process, lambda count, target: self._notice_parent())
            elif program.spawning and not self._work:
                starts.run_in_place(program.spawning, self._channel)
        if program.preseed:
            seeding.seed_everything(self._assignment.setting.seed)

    def _start_process(self, start: Function, child: object) -> None:
        self._notice_parent(may_be_helper=True)
        start(child)

    def _notice_parent(self, may_be_helper: bool = False) -> None:
        """A process that a rank starts once it has joined a group, or trained, is a helper."""
        if not (self._groups.has_joined or (self._observer and self._observer.has_stepped)):
            starts.give_up_for_parent(self._channel, may_be_helper=may_be_helper)

    def _activity(self) -> int:
        return self._observer.activity if self._observer else 0

    def _training_thread(self) -> int | None:
        return self._observer.training_thread if self._observer else None

    def _park(self) -> NoReturn:
        self._channel.stop(self._last_word("parked"))

    def _fail(self, failure: Ended) -> NoReturn:
        if self._channel.in_rank:
            if failure.how == "unable":
                self._channel.stop(failure)
            self._channel.send(failure.model_copy(update={"settings": self._settings()}))
        process.leave(1)

    def _note_dead_thread(self, print_error: Function, died: threading.ExceptHookArgs) -> None:
        print_error(died)
        if died.exc_value is None or isinstance(died.exc_value, SystemExit):
            return
        failure = failures.describe(self._assignment, died.exc_value)
        if self._observer and threading.get_ident() in self._observer.threads:
            failure.message += " (in the thread that trains)"
            self._fail(failure)
        self._channel.send(ThreadRaised(message=failure.message, position=failure.position or Position()))

    def _last_word(self, how: Literal["finished", "parked"]) -> Ended:
        self._groups.collectives()  # reports a group that was joined out of sight
        if self._observer:
            self._observer.finish()
        return Ended(
            how=how,
            peak_memory=environment.peak_memory(self._device),
            cpu_wait_share=environment.cpu_wait_share(),
            settings=self._settings(),
        )

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = dict(seeding.read_settings())
        if self._assignment.setting.backend == "nccl":
            settings["variables"] = environment.variables()
        if self._mode.mode == "warn":
            settings["nondeterministic_ops"] = sorted(self._nondeterministic_ops)
        return settings

    def _note_warning(self, show: Function, warning: warnings.WarningMessage) -> None:
        if match := _NONDETERMINISTIC.match(str(warning.message)):
            self._nondeterministic_ops.add(match[1])
        show(warning)
