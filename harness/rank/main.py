"""One rank, from its fork to its last word."""

import os
import re
import sys
import threading
import traceback
import warnings
from typing import Any, Literal, NoReturn

import torch

from harness import seeding
from harness.errors import Unverified
from harness.evidence.assignment import Assignment
from harness.evidence.run import Ended, Started, ThreadRaised
from harness.evidence.spec import Probe, Training
from harness.rank import environment, lightning_fabric, process, programs, protection
from harness.rank.channel import Channel
from harness.rank.context import Park
from harness.rank.groups import Groups
from harness.rank.hooks.observer import Observer
from harness.rank.patching import Function, wrap
from harness.rank.watcher import Watcher
from harness.torch_compat import MissingName

_LONGEST_MESSAGE = 2000
_NONDETERMINISTIC = re.compile(r"(.*?) does not have a deterministic implementation")


def be_rank(assignment: Assignment, events: int, output: int, *namespaces: int) -> NoReturn:
    process.begin(assignment, output)
    channel = Channel(events)
    if assignment.view:
        try:
            protection.enter(assignment, assignment.view, namespaces, channel)
        except OSError as error:
            hint = "Set HARNESS_PROTECTION=landlock, or none, to run with less protection."
            channel.give_up("not_protected", f"a rank could not enter the view of your files: {error}", hint)
    _Rank(assignment, channel).live()


class _Rank:
    def __init__(self, assignment: Assignment, channel: Channel) -> None:
        self._assignment, self._channel = assignment, channel
        self._groups = Groups(assignment, channel)
        self._device = torch.device("cpu")
        self._observer: Observer | None = None
        self._nondeterministic_ops: set[str] = set()

    def live(self) -> NoReturn:
        Watcher(self._assignment, self._channel, self._groups, self._activity, self._training_thread).start()
        try:
            self._set_up()
            self._run()
        except SystemExit as request:
            if request.code not in (None, 0):
                print(request.code, file=sys.stderr)
                self._fail("exited", f"sys.exit({request.code!r})", request)
        except Park:
            self._park()
        except Unverified as problem:
            self._channel.give_up(problem.reason, problem.message, problem.hint)
        except MissingName as missing:
            self._channel.give_up("missing_torch_name", str(missing))
        except BaseException as error:
            traceback.print_exc()
            self._fail("raised", f"{type(error).__name__}: {error}".removesuffix(": "), error)
        process.wind_down()
        if self._channel.in_rank:
            self._channel.send(self._last_word("finished"))
        process.leave(0)

    def _set_up(self) -> None:
        setting = self._assignment.setting
        mode = seeding.Determinism(**setting.determinism.model_dump())
        if mode.mode != "off" or mode.launch_blocking:  # `off` leaves the user's own variables alone
            seeding.set_determinism(mode)
        if setting.device == "cuda":
            if gpu := os.environ.get("HARNESS_GPU"):
                environment.show_only_gpu(int(gpu))
            self._device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
            torch.cuda.set_device(self._device)
            if mode.mode == "fast":
                seeding.set_determinism(mode)  # again, for this GPU's L2 fetch granularity
        if mode.mode == "warn":
            wrap(warnings, "_showwarnmsg", self._note_warning)
        self._channel.send(Started(environment=environment.describe(self._device)))
        self._groups.install()

    def _run(self) -> None:
        program = self._assignment.spec.program
        if isinstance(program, Probe):
            programs.run_probe(self._assignment, program, self._device, self._channel)
            return
        self._observer = Observer(self._assignment, program, self._device, self._channel, self._groups, self._park)
        self._prepare_for(program)
        programs.run_as_main(self._assignment, program)

    def _prepare_for(self, program: Training) -> None:
        if program.is_user_script:
            wrap(threading, "excepthook", self._note_dead_thread)
            process.keep_descriptors_open()
            lightning_fabric.accept_arguments()
        if program.preseed:
            seeding.seed_everything(self._assignment.setting.seed)

    def _activity(self) -> int:
        return self._observer.activity if self._observer else 0

    def _training_thread(self) -> int | None:
        return self._observer.training_thread if self._observer else None

    def _park(self) -> NoReturn:
        self._channel.stop(self._last_word("parked"))

    def _fail(self, how: Literal["raised", "exited"], message: str, error: BaseException) -> NoReturn:
        if self._channel.in_rank:
            position = self._assignment.locator.locate(traceback.extract_tb(error.__traceback__))
            message = self._assignment.locator.tidy(message[:_LONGEST_MESSAGE])
            if (view := self._assignment.view) and (refusal := protection.refused_write(view, error)):
                where = f" at {position.location}" if position.location else ""
                message = f"a write{where} was refused, to protect your files: {refusal.message[:_LONGEST_MESSAGE]}"
                self._channel.give_up(refusal.reason, self._assignment.locator.tidy(message), refusal.hint)
            self._channel.send(Ended(how=how, message=message, position=position, settings=self._settings()))
        process.leave(1)

    def _note_dead_thread(self, print_error: Function, died: threading.ExceptHookArgs) -> None:
        print_error(died)
        if died.exc_value is None or isinstance(died.exc_value, SystemExit):
            return
        message = f"{died.exc_type.__name__}: {died.exc_value}".removesuffix(": ")
        if self._observer and threading.get_ident() in self._observer.threads:
            self._fail("raised", f"{message} (in the thread that trains)", died.exc_value)
        locator = self._assignment.locator
        position = locator.locate(traceback.extract_tb(died.exc_traceback))
        self._channel.send(ThreadRaised(message=locator.tidy(message[:_LONGEST_MESSAGE]), position=position))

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
        if self._assignment.setting.determinism.mode == "warn":
            settings["nondeterministic_ops"] = sorted(self._nondeterministic_ops)
        return settings

    def _note_warning(self, show: Function, warning: warnings.WarningMessage) -> None:
        if match := _NONDETERMINISTIC.match(str(warning.message)):
            self._nondeterministic_ops.add(match[1])
        show(warning)
