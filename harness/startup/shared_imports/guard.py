"""Watches imports for all that would make them differ from rank to rank, or that a fork does not inherit."""

import functools
import multiprocessing
import os
import pickle
import random
import sys
import sysconfig
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch

from harness import seeding
from harness.evidence.assignment import ImportPlan
from harness.evidence.position import is_library
from harness.instruments.cuda_on_cpu import answers
from harness.isolation.redirects import WRITING_FLAGS
from harness.rank import aliases
from harness.rank.patching import Function, Patch, on_audit
from harness.sandbox.folders import lies_in
from harness.startup.shared_imports import callers, known_packages
from harness.torch_compat import Private

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_CHANGING_FILES = {"os.remove", "os.rename", "os.mkdir", "os.rmdir", "os.symlink", "os.link", "os.truncate", "os.chmod"}
_USING_FILES = {"open", "os.listdir", "os.scandir", *_CHANGING_FILES}
_REFUSED_EVENTS = {
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.getaddrinfo"), "uses the network"),
    **dict.fromkeys(("subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "os.exec"), "starts a process"),
    "os.chdir": "changes the current folder",
    "sqlite3.connect": "opens a database",
}
_MOST_DRAWS = 1000
_CLOCKS = [f"{clock}{unit}" for clock in ("time", "monotonic", "perf_counter", "process_time") for unit in ("", "_ns")]
_FORK_SAFE_THREADS = {"jemalloc_bg_thd"}  # pyarrow's allocator, which starts it anew in a fork
_watched = functools.partial(Patch, "While a fork server runs shared imports, it sees what they depend on.")
_READING = _watched(Private("os", "_Environ.__getitem__"))
_LISTING = _watched(Private("os", "_Environ.__iter__"))
_WRITING = _watched(Private("os", "_Environ.__setitem__"), Private("os", "_Environ.__delitem__"))
_PATHS = _watched("os:stat,lstat,access")
_FOLDER = _watched("os:getcwd")
_SEEDING = _watched("random:Random.seed")
_DRAWING = _watched("random:Random.random,getrandbits")
_DATES = _watched("time:localtime,gmtime,ctime,asctime")
_FORMATTED_DATES = _watched("time:strftime")
_AUTOCAST = _watched("torch:autocast.__init__")
_CUDA_QUESTIONS = _watched(*(f"{one.module}:{one.path}" for one in answers.QUESTIONS.targets))
_VARYING_VALUES = {
    "reads the clock": _watched(*(f"time:{name}" for name in _CLOCKS)),
    "asks for its process id": _watched("os:getpid,getppid"),
    # The last of these seeds a numpy generator that was given no seed.
    "draws random numbers": _watched(
        "os:urandom", Private("random", "_urandom"), "random:random,getrandbits", "numpy.random.bit_generator:randbits"
    ),
}


@dataclass
class ImportTrace:
    """What the imports depended on, each with the number of the first statement that did, and what they left."""

    output: str  # a file
    python_path: list[str] = field(default_factory=lambda: list(sys.path))
    variables_read: dict[str, tuple[int, str | None]] = field(default_factory=dict)
    variable_listings: dict[frozenset[str], int] = field(default_factory=dict)
    variables_written: dict[str, str | None] = field(default_factory=dict)
    relative_paths: dict[str, int] = field(default_factory=dict)
    modules_sought: dict[str, int] = field(default_factory=dict)
    files_read: set[str] = field(default_factory=set)
    asked_about_cuda: int | None = None
    words_drawn: int = 0  # from Python's global generator, by known packages
    unseeded_generators: list[random.Random] = field(default_factory=list)


class ImportGuard:
    def __init__(self, plan: ImportPlan, refuse: Callable[[int, str], NoReturn]) -> None:
        self._plan, self._refuse_statement = plan, refuse
        self._folder = os.path.join(plan.scratch, "cwd")  # a relative write from C then harms nothing
        self.trace = ImportTrace(output=os.path.join(plan.scratch, "output"))
        self._statement = 0
        self._is_watching = False
        self._set_by_script: set[str] = set()
        self._patches: list[Patch] = []
        self._originals: dict[Function, Function] = {}  # by their stand-ins

    def run(self) -> None:
        variables, cwd, arguments = dict(os.environ), os.getcwd(), sys.argv
        self._enter_scratch_space()
        self._watch()
        watched_arguments = weakref.ref(sys.argv)
        before = _process_state()
        for number, statement in enumerate(self._plan.statements):
            self._statement = number
            python_generator = random.getstate()
            self._execute(statement)
            self._note_draws_since(python_generator)
            for folder in known_packages.temporary_folders():
                folder.cleanup()
            for what, state in _process_state().items():
                if state != before[what]:
                    self._refuse(what)
            if os.listdir(self._folder):
                self._refuse("writes a file")
        sys.argv = arguments
        if watched_arguments() is not None:
            self._refuse_statement(0, "keeps the command line")
        os.chdir(cwd)
        sys.meta_path.remove(self)
        for patch in self._patches:  # a function that a package has replaced in turn stays as it is
            patch.replace(lambda name, current: self._originals.get(current, current))
        os.environ.clear()
        os.environ.update(variables)
        tempfile.tempdir = None

    def remove_stand_ins(self) -> None:
        """Puts the original functions back in the modules that imported a watched function by name."""
        for stand_in, original in self._originals.items():
            aliases.replace(stand_in, original)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the first finder on sys.meta_path, which finds nothing itself."""
        if self._is_watching and path is None:
            self.trace.modules_sought.setdefault(name, self._statement)

    def _enter_scratch_space(self) -> None:
        os.mkdir(self._folder)
        os.chdir(self._folder)
        os.environ.update(self._plan.variables)
        tempfile.tempdir = self._folder
        output = os.open(self.trace.output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.close(output)
        # Some packages keep this module, so the ranks run their script in the same one.
        sys.modules["__main__"] = ModuleType("__main__")

    def _execute(self, statement: str) -> None:
        self._is_watching = True
        try:
            exec(statement, {"os": os})
        except BaseException as error:
            self._refuse(f"raised {type(error).__name__}")
        self._is_watching = False

    def _refuse(self, why: str) -> NoReturn:
        self._is_watching = False
        self._refuse_statement(self._statement, why)

    def _watch(self) -> None:
        on_audit(("exec", *_REFUSED_EVENTS, *_USING_FILES), functools.partial(self._if_watching, self._examine))
        sys.meta_path.insert(0, self)
        sys.argv = _WatchedArguments(lambda: self._refuse("reads the command line") if self._is_watching else None)
        notes: dict[Patch, Callable[..., None]] = {
            _READING: self._note_read,
            _LISTING: self._note_listing,
            _WRITING: self._note_write,
            _PATHS: self._note_path,
            _FOLDER: self._note_cwd,
            _SEEDING: self._note_seed,
            **{patch: functools.partial(self._note_varying_value, why) for why, patch in _VARYING_VALUES.items()},
            _DRAWING: self._note_draw,
            _DATES: self._note_date,
            _FORMATTED_DATES: self._note_formatted_date,
            _AUTOCAST: self._note_autocast,
            _CUDA_QUESTIONS: self._note_cuda_question,
        }
        for patch, note in notes.items():
            patch.replace(functools.partial(self._noting, note))
            self._patches.append(patch)

    def _noting(self, note: Callable[..., None], name: str, original: Function) -> Function:
        @functools.wraps(original)
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            self._if_watching(note, *args, **kwargs)
            return original(*args, **kwargs)

        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
            if original in supported:
                supported.add(stand_in)
        self._originals[stand_in] = original
        return stand_in

    def _note_varying_value(self, why: str, *_: object, **__: object) -> None:
        """Refuses an import that may keep such a value, since every rank forked from here would get the same one."""
        if not callers.may_keep_varying_value():
            self._refuse(why)

    def _note_draw(self, generator: random.Random, *_: object) -> None:
        if generator is vars(random)["_inst"] or generator in self.trace.unseeded_generators:
            self._note_varying_value("draws random numbers")

    def _note_date(self, moment: object = None) -> None:
        if moment is None:
            self._note_varying_value("reads the clock")

    def _note_formatted_date(self, pattern: str, moment: object = None) -> None:
        if pattern != "%Y":  # as in a copyright line
            self._note_date(moment)

    def _note_read(self, environment: object, name: str | bytes) -> None:
        name = os.fsdecode(name)
        is_known = name in self.trace.variables_written or name in self._set_by_script
        if not is_known and not callers.may_read_surroundings():
            self.trace.variables_read.setdefault(name, (self._statement, os.environ.get(name)))

    def _note_listing(self, environment: object) -> None:
        if not callers.may_read_surroundings():
            self.trace.variable_listings.setdefault(frozenset(os.environ), self._statement)

    def _note_write(self, environment: object, name: str | bytes, value: str | bytes | None = None) -> None:
        name = os.fsdecode(name)
        if self._plan.statements[self._statement].startswith("os.environ"):
            self._set_by_script.add(name)
        elif name in self._set_by_script:
            self._refuse(f"changes the variable {name}, which the script has set")
        else:
            self.trace.variables_written[name] = None if value is None else os.fsdecode(value)

    def _note_path(self, path: object = None, *_: object, dir_fd: int | None = None, **__: object) -> None:
        if (
            isinstance(path, str | bytes | os.PathLike)
            and dir_fd is None
            and not os.path.isabs(path)
            and not callers.may_read_surroundings()
        ):
            self.trace.relative_paths.setdefault(os.fsdecode(path), self._statement)

    def _note_cwd(self) -> None:
        if not callers.may_read_surroundings() and "inspect" not in callers.modules():
            self._refuse("asks for the current folder")

    def _note_seed(self, generator: random.Random, a: object = None, *_: object, **__: object) -> None:
        if a is None:
            self.trace.unseeded_generators.append(generator)
        elif generator in self.trace.unseeded_generators:
            self.trace.unseeded_generators.remove(generator)

    def _note_draws_since(self, earlier: tuple[Any, ...]) -> None:
        """Known packages draw a few numbers for their ids. Any other change of the state is taken for seeding."""
        replica, state = random.Random(), random.getstate()
        if state == earlier:
            return
        replica.setstate(earlier)
        for _ in range(_MOST_DRAWS):
            replica.getrandbits(32)
            self.trace.words_drawn += 1
            if replica.getstate() == state:
                break
        else:
            self._refuse("seeds Python's global generator")

    def _note_autocast(
        self,
        context: object,
        device_type: str = "",
        dtype: object = None,
        enabled: bool = True,
        *_: object,
        **__: object,
    ) -> None:
        if enabled:
            self._refuse("sets up autocast")

    def _note_cuda_question(self, *_: object, **__: object) -> None:
        if not self._plan.on_cpu:
            self._refuse("asks about CUDA")
        if self.trace.asked_about_cuda is None:
            self.trace.asked_about_cuda = self._statement

    def _if_watching(self, note: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """The calls that `note` makes itself are not watched."""
        if not self._is_watching:
            return
        self._is_watching = False
        try:
            note(*args, **kwargs)
        finally:
            self._is_watching = True

    def _examine(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "exec" and isinstance(args[0], CodeType):
            self._examine_module(args[0])
        elif event in _REFUSED_EVENTS and not callers.is_asking_the_system():
            self._refuse(_REFUSED_EVENTS[event])
        elif event in _USING_FILES and not isinstance(args[0], int):
            path = os.fsdecode(args[0] or ".")
            if event in _CHANGING_FILES or (event == "open" and args[2] & WRITING_FLAGS):
                is_harmless = (
                    "__pycache__" in path or path == os.devnull or (event == "os.mkdir" and os.path.isdir(path))
                )
                if not (is_harmless or lies_in(os.path.abspath(path), [self._folder])):
                    self._refuse(f"writes to {path}")
            elif not os.path.isabs(path):
                self._note_path(path)
            elif not (_is_installed(path) or lies_in(path, ["/proc", "/sys", "/dev"])) and os.path.isfile(path):
                self.trace.files_read.add(path)

    def _examine_module(self, code: CodeType) -> None:
        if os.path.isabs(code.co_filename) and not _is_installed(code.co_filename):
            self._refuse(f"runs {code.co_filename}, which is not part of an installed package")
        # The methods of datetime are compiled, and cannot be replaced.
        module = code.co_filename.rpartition("-packages/")[2].removesuffix(".py").replace(os.sep, ".")
        may_read = "datetime" in code.co_names and {"now", "utcnow"} & set(code.co_names)
        if may_read and is_library(code.co_filename) and not known_packages.keeps_only_own_ids(module):
            self._refuse("reads the clock")


class _WatchedArguments(list[str]):
    def __init__(self, on_read: Callable[[], None]) -> None:
        super().__init__(["-c"])
        self._on_read = on_read

    def __getitem__(self, index: Any) -> Any:
        self._on_read()
        return super().__getitem__(index)

    def __iter__(self) -> Any:
        self._on_read()
        return super().__iter__()

    def __contains__(self, item: object) -> bool:
        self._on_read()
        return super().__contains__(item)

    def __len__(self) -> int:
        self._on_read()
        return super().__len__()


def _process_state() -> dict[str, object]:
    """Returns the state that an import must not change. Each key is the reason to give if it does."""
    threads = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):  # it has just ended
            threads.append((task / "comm").read_text().strip())
    generators = np.random.get_state(), torch.get_rng_state().tolist()
    return {
        "starts a thread": sorted(name for name in threads if name not in _FORK_SAFE_THREADS),
        "keeps a file or a socket open": len(os.listdir("/proc/self/fd")),
        "starts CUDA": torch.cuda.is_initialized(),
        "uses the global generator of numpy or torch": pickle.dumps(generators),
        "changes torch's settings for determinism or precision": seeding.read_settings(),
        "sets the start method of multiprocessing": multiprocessing.get_start_method(allow_none=True),
    }


def _is_installed(file: str) -> bool:
    return is_library(file) or file.startswith(_STANDARD_LIBRARY)
