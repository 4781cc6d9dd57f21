"""One rank, from its fork to its last word."""

import os
import re
import sys
import traceback
import warnings
from typing import Any, Literal, NoReturn

import torch

from harness import seeding
from harness.errors import Unverified
from harness.evidence.assignment import Assignment
from harness.evidence.run import Ended, Started
from harness.evidence.spec import Probe, Training
from harness.rank import environment, lightning_fabric, links, process, programs
from harness.rank.channel import Channel
from harness.rank.context import Park
from harness.rank.groups import Groups
from harness.rank.hooks.observer import Observer
from harness.rank.patching import Function, wrap
from harness.rank.watcher import Watcher
from harness.torch_compat import MissingName

_LONGEST_MESSAGE = 2000
_NONDETERMINISTIC = re.compile(r"(.*?) does not have a deterministic implementation")


def be_rank(assignment: Assignment, events: int, output: int) -> NoReturn:
    process.begin(assignment, output)
    _Rank(assignment, Channel(events)).live()


class _Rank:
    def __init__(self, assignment: Assignment, channel: Channel) -> None:
        self._assignment, self._channel = assignment, channel
        self._groups = Groups(assignment, channel)
        self._device = torch.device("cpu")
        self._observer: Observer | None = None
        self._nondeterministic_ops: set[str] = set()

    def live(self) -> NoReturn:
        Watcher(self._assignment, self._channel, self._groups, self._activity).start()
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
        if self._assignment.view_root:
            links.protect(self._assignment.view_root)
            lightning_fabric.accept_arguments()
        if program.preseed:
            seeding.seed_everything(self._assignment.setting.seed)

    def _activity(self) -> int:
        return self._observer.activity if self._observer else 0

    def _park(self) -> NoReturn:
        self._channel.stop(self._last_word("parked"))

    def _fail(self, how: Literal["raised", "exited"], message: str, error: BaseException) -> NoReturn:
        if self._channel.in_rank:
            position = self._assignment.locator.locate(traceback.extract_tb(error.__traceback__))
            message = self._assignment.locator.tidy(message[:_LONGEST_MESSAGE])
            self._channel.send(Ended(how=how, message=message, position=position, settings=self._settings()))
        process.leave(1)

    def _last_word(self, how: Literal["finished", "parked"]) -> Ended:
        self._groups.collectives()  # reports a group that was joined out of sight
        if self._observer:
            self._observer.finish()
        return Ended(
            how=how,
            peak_memory=environment.peak_memory(self._device),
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
