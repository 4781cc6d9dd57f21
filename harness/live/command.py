"""Runs the user's command, and stands in for it towards signals and for its exit code.

All watching happens in a child process. Whatever becomes of that one, this process still waits for the command.
"""

import errno
import functools
import os
import secrets
import select
import shutil
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from harness.errors import UsageError
from harness.live import protocol
from harness.live.settings import Settings

_PASSED_ON = frozenset(
    getattr(signal, f"SIG{name}") for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU", "URG")
)

_BOOTSTRAP = Path(__file__).parent / "bootstrap"
_WITNESS_SECONDS = 0.5  # for the watcher to get the same signal
_LAST_REPORT_SECONDS = 60
_FROM_KERNEL = 0x80  # SI_KERNEL, as for the terminal's Ctrl-C


def monitor(settings: Settings) -> int:
    """Returns the command's exit code, or 1 if the watcher aborted it."""
    listener, name = socket.socket(socket.AF_UNIX), f"harness-monitor-{secrets.token_hex(8)}"
    listener.bind(f"\0{name}")  # a name that is no file, so that a full disk does not matter
    listener.listen(socket.SOMAXCONN)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})
    try:
        with listener:
            command = _start(settings, name, mask)
            ours, theirs = socket.socketpair()
            watcher = 0
            with theirs, suppress(OSError):  # without a watcher, the job still runs
                if not (watcher := os.fork()):
                    ours.close()
                    _watch(settings, listener, theirs, command)
        with ours:
            return _Waiter(command, watcher, ours).wait()
    finally:
        while signal.sigtimedwait(_PASSED_ON, 0):  # too late for the job, and no reason to lose its exit code
            pass
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start(settings: Settings, address: str, mask: set[int | signal.Signals]) -> int:
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_BOOTSTRAP), os.environ.get("PYTHONPATH")])),
        protocol.ADDRESS_VARIABLE: address,
        protocol.TIMEOUT_VARIABLE: str(settings.timeout),
    }
    variables.pop(protocol.CLAIMED_VARIABLE, None)
    if "TORCH_NCCL_TRACE_BUFFER_SIZE" not in variables:
        variables.setdefault("TORCH_FR_BUFFER_SIZE", "2000")  # torch's default, but in 2.9 the recorder is off
    program = settings.command[0]
    ignored_by_python = (signal.SIGPIPE, signal.SIGXFSZ)
    spawn = functools.partial(os.posix_spawnp, setsigmask=mask, setsigdef=ignored_by_python)
    try:
        try:
            return spawn(program, list(settings.command), variables)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
        # A shell runs a script that has no #! line itself.
        return spawn("/bin/sh", ["sh", shutil.which(program) or program, *settings.command[1:]], variables)
    except (OSError, ValueError) as error:
        remedy = "Give the command that launches your job, as in: harness monitor -- torchrun train.py"
        why = getattr(error, "strerror", error)
        raise UsageError(f"cannot run {settings.secrets.mask_word(program)!r}: {why}. {remedy}") from None


def _watch(settings: Settings, listener: socket.socket, parent: socket.socket, command: int) -> NoReturn:
    try:
        parent.setblocking(False)
        for number in _PASSED_ON:
            signal.signal(number, lambda number, frame: None)
        signal.set_wakeup_fd(parent.fileno(), warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        nowhere = os.open(os.devnull, os.O_RDWR)  # standard input and output are the job's alone
        os.dup2(nowhere, 0)
        os.dup2(nowhere, 1)
        from harness.live.watcher import Watcher

        Watcher(settings, listener, parent, command).run()
    except BaseException:
        import traceback

        text = settings.secrets.mask(traceback.format_exc())
        print(
            f"harness: the monitor failed, and the job runs on unwatched. Please report this:\n{text}", file=sys.stderr
        )
    finally:
        os._exit(0)


class _Waiter:
    def __init__(self, command: int, watcher: int, channel: socket.socket) -> None:
        self._command, self._watcher, self._channel = command, watcher, channel
        self._heard: dict[int, float] = {}  # when the watcher last sent each byte
        self._code: int | None = None

    def wait(self) -> int:
        while self._code is None:
            got = signal.sigtimedwait({*_PASSED_ON, signal.SIGCHLD}, _WITNESS_SECONDS)
            self._listen(0)
            if got is None or got.si_signo == signal.SIGCHLD:
                self._reap()
            else:
                self._tell(f"signal {got.si_signo}")
                if not self._has_reached_all(got):
                    os.kill(self._command, got.si_signo)
        self._tell(f"exit {self._code}")
        self._reap()
        deadline = time.monotonic() + _LAST_REPORT_SECONDS
        while self._watcher and (left := deadline - time.monotonic()) > 0:
            signal.sigtimedwait({signal.SIGCHLD}, min(left, 1))
            self._reap()
        if self._watcher:
            os.kill(self._watcher, signal.SIGKILL)
        self._listen(0)
        return 1 if protocol.ABORTED in self._heard else self._code

    def _has_reached_all(self, got: signal.struct_siginfo) -> bool:
        """Whether the command has had this signal too, in which case a second one might cut its clean-up short.

        A terminal, `timeout` and Slurm signal a whole group of processes, which the watcher is in. `kill PID` and
        `docker stop` signal only this one.
        """
        if os.getpgid(self._command) != os.getpgrp():
            return False
        now = time.monotonic()
        if self._heard.get(got.si_signo, now) < now - 2 * _WITNESS_SECONDS:
            del self._heard[got.si_signo]  # that one was for the watcher alone
        while got.si_signo not in self._heard and (left := now + _WITNESS_SECONDS - time.monotonic()) > 0:
            if not self._listen(left):
                break
        is_from_terminal = got.si_code == _FROM_KERNEL and got.si_signo in (signal.SIGINT, signal.SIGQUIT)
        return self._heard.pop(got.si_signo, None) is not None or is_from_terminal

    def _listen(self, seconds: float) -> bool:
        """Returns False once the watcher has gone."""
        with suppress(OSError):
            if select.select([self._channel], [], [], seconds)[0]:
                received = self._channel.recv(4096)
                self._heard.update(dict.fromkeys(received, time.monotonic()))
                return bool(received)
            return True
        return False

    def _tell(self, line: str) -> None:
        with suppress(OSError):
            self._channel.send(f"{line}\n".encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

    def _reap(self) -> None:
        """As a container's first process, it also inherits the job's orphans."""
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                code = os.waitstatus_to_exitcode(ended[1])
                if ended[0] == self._command:
                    self._code = code if code >= 0 else 128 - code
                elif ended[0] == self._watcher:
                    self._watcher = 0
                    if code:
                        with suppress(OSError):
                            os.write(2, b"harness: the monitor was killed, and the job runs on unwatched\n")
