"""Reads a rank's stack from outside with py-spy, and says what a stack means."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from traceback import FrameSummary

from harness.errors import Unverified
from harness.evidence.position import Locator, Position
from harness.live.protocol import is_own, is_users, portable, with_autograd_thread
from harness.thread_stacks import StackFrame

_PY_SPY_SECONDS = 3
# torch waits for other ranks in compiled code below these.
_WAITING_IN = ("/torch/autograd/graph.py", "/torch/distributed/", "/torch/nn/parallel/")
_NETWORK = ("<python>/socket.py", "<python>/ssl.py", "<python>/http/client.py")
_COMPILERS = ("/torch/_inductor/compile_fx", "/torch/_dynamo/convert_frame", "/torch/utils/cpp_extension")


def locate(stack: Sequence[StackFrame], cwd: str) -> Position:
    frames = []
    for file, line, function in stack:
        if not is_own(file):
            text = FrameSummary(os.path.join(cwd, file), line, function).line
            frames.append(FrameSummary(portable(file), line, function, line=text or ""))
    return Locator(cwd).locate(frames) if frames else Position()


def may_wait(stack: Sequence[StackFrame]) -> bool:
    """Whether the innermost frame is one in which torch waits for other ranks, as in a collective or in backward."""
    innermost = next((file for file, _, _ in reversed(stack) if not is_own(file)), "")
    return any(part in innermost for part in _WAITING_IN) and "/torch/distributed/checkpoint/" not in innermost


def is_on_network(stack: Sequence[StackFrame]) -> bool:
    return bool(stack) and portable(stack[-1][0]) in _NETWORK


def is_compiling(stack: Sequence[StackFrame]) -> bool:
    return any(part in file for file, _, _ in stack for part in _COMPILERS)


def read_stack(pid: int) -> list[StackFrame]:
    """Returns the stack of the thread that trains, outermost first, without pausing the process. Raises Unverified.

    That is the main thread, unless it only waits for another one that is in both the user's code and torch.
    """
    command = [_py_spy(), "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PY_SPY_SECONDS)
        said = done.stderr or done.stdout
        threads = json.loads(done.stdout) if done.returncode == 0 else []
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        said, threads = str(error), []
    if "permission" in said.lower() and not threads:
        raise no_permission(pid)
    # Without pausing, py-spy may not learn the system's ids. Python lists its oldest thread last.
    threads.reverse()
    threads.sort(key=lambda thread: thread.get("os_thread_id") != pid)
    stacks = [[(one["filename"], one["line"], one["name"]) for one in thread["frames"][::-1]] for thread in threads]
    if not (stacks := list(filter(None, stacks))):
        why = said.strip().partition("\n")[0][:200]
        raise Unverified("no_stack", f"py-spy could not read process {pid}: {why}", "Upgrade py-spy, and try again.")
    is_joining = portable(stacks[0][-1][0]) == "<python>/threading.py"
    others = (one for one in stacks[1:] if is_joining and any(is_users(file) for file, _, _ in one))
    own = next((one for one in others if any("/torch/" in file for file, _, _ in one)), stacks[0])
    return with_autograd_thread(own, stacks[1:])


def no_permission(pid: int) -> Unverified:
    return Unverified(
        "no_permission",
        f"the system does not let this user read process {pid}",
        'Run it as root, as in: sudo env "PATH=$PATH" harness diagnose PID\n'
        "For your own processes, `sudo sysctl kernel.yama.ptrace_scope=0` is enough.\n"
        "In Docker, use `docker exec --privileged`. In Kubernetes, give the container the capability SYS_PTRACE.",
    )


def _py_spy() -> str:
    beside = os.pathsep.join([sysconfig.get_path("scripts"), os.path.dirname(sys.executable)])
    if program := shutil.which("py-spy", path=beside) or shutil.which("py-spy"):
        return program
    raise Unverified("no_stack", "py-spy, which reads the stacks, is not installed", "Run `pip install py-spy`.")
