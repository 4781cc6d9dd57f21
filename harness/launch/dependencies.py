"""Gives another Python environment the packages that ranks need, in a folder beside it. Nothing is installed in it."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import xxhash
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from harness.errors import Unverified

# It must run in any Python 3, so that one which is too old gets a clear message.
SURVEY = """\
import json, sys, sysconfig
try:
    from importlib.metadata import distributions
except ImportError:
    distributions = list
versions = {one.metadata["Name"]: one.version for one in reversed(list(distributions())) if one.metadata["Name"]}
print(json.dumps([sys.version_info[:2], sysconfig.get_config_var("SOABI"), versions]))
"""
_FOR_RANKS = ("numpy", "psutil", "pydantic", "pyyaml", "safetensors", "wrapt", "xxhash")
_OLDEST_PYTHON = [3, 10]
_SECONDS = 600


@dataclass(frozen=True)
class Environment:
    name: str  # for messages
    python_version: str
    abi: str
    versions: Mapping[str, str]  # of its packages

    @classmethod
    def read(cls, name: str, output: str) -> "Environment":
        """`output` is what SURVEY printed there. Raises Unverified if no rank could run in it."""
        try:
            version, abi, versions = json.loads(output.strip().rpartition("\n")[2])
        except (ValueError, TypeError):
            said = output.strip().rpartition("\n")[2][:200] or "it printed nothing"
            raise _unfit(f"{name} did not run as Python 3: {said}", "Name a Python that has torch.") from None
        if version < _OLDEST_PYTHON:
            raise _unfit(f"{name} has Python {version[0]}.{version[1]}", "Ranks need Python 3.10 or later.")
        found = cls(name, "{}.{}".format(*version), abi, {canonicalize_name(key): versions[key] for key in versions})
        if "torch" not in found.versions:
            raise _unfit(f"{name} has no torch", "Install torch and the script's own packages there.")
        return found

    def lacks(self, requirement: Requirement) -> bool:
        markers = {"python_version": self.python_version, "python_full_version": f"{self.python_version}.0"}
        if requirement.marker and not requirement.marker.evaluate(markers | {"extra": ""}):
            return False
        version = self.versions.get(canonicalize_name(requirement.name))
        return version is None or not requirement.specifier.contains(version, prereleases=True)


def survey(python: str) -> Environment:
    try:
        done = _run([python, "-c", SURVEY], cwd="/")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _unfit(f"{python} did not start: {error}", "Name a Python that has torch.") from None
    return Environment.read(python, done.stderr if done.returncode else done.stdout)


def provide(environment: Environment, parent: Path) -> Path:
    """Returns a new folder for the front of that environment's path, with only the packages that it lacks.

    All others stay its own, so that an old numpy is still part of what is compared. The packages are copied from the
    harness's environment if that has the same Python version, and are otherwise fetched once from the package index.
    """
    folder = parent / "site-packages"  # by this name, its files do not count as the user's code
    folder.mkdir()
    declared = map(Requirement, metadata.requires("distributed-harness") or ())
    waiting = [one for one in declared if one.name in _FOR_RANKS and environment.lacks(one)]
    is_alike = environment.abi == sysconfig.get_config_var("SOABI")
    source = sys.path if is_alike or not waiting else [str(_fetched(environment, sorted(map(str, waiting))))]
    copied = set()
    while waiting:
        if (name := canonicalize_name(waiting.pop().name)) not in copied:
            copied.add(name)
            waiting += filter(environment.lacks, _copy(name, source, folder))
    return folder


def _copy(name: str, source: list[str], folder: Path) -> Iterator[Requirement]:
    """Copies an installed package, and returns what it requires."""
    package = next(iter(metadata.distributions(name=name, path=source)), None)
    if not (package and package.files):
        raise _unfit(f"the base's environment lacks {name}, and the harness has no copy", "Install it there.")
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if (path := Path(str(package.locate_file(top)))).is_dir():
            shutil.copytree(path, folder / top, dirs_exist_ok=True)
        elif path.exists():
            shutil.copy2(path, folder)
    return map(Requirement, package.requires or ())


def _fetched(environment: Environment, requirements: list[str]) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "distributed-harness")
    folder = cache / f"{environment.abi}-{xxhash.xxh3_64_hexdigest(repr(requirements).encode())}"
    if folder.is_dir():
        return folder
    installer = [sys.executable, "-m", "pip"] if importlib.util.find_spec("pip") else ["uv", "pip"]
    options = ["--quiet", "--only-binary=:all:", f"--python-version={environment.python_version}"]
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as partial:
            done = _run([*installer, "install", *options, f"--target={partial}/packages", *requirements], cwd=partial)
            if not done.returncode:
                with suppress(OSError):  # another harness was faster
                    os.rename(f"{partial}/packages", folder)
                return folder
        lines = done.stderr.strip().splitlines() or ["it printed nothing"]
        why = next((line for line in lines if line.lower().startswith("error")), lines[-1])
    except (OSError, subprocess.TimeoutExpired) as error:
        why = str(error)
    names = " ".join(Requirement(one).name for one in requirements)
    message = f"{environment.name} lacks packages that ranks need, and they could not be fetched: {why}"
    raise _unfit(message, f"Make a package index reachable for pip, or install them there: {names}.")


def _run(command: Sequence[str], cwd: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_SECONDS
    )


def _unfit(message: str, hint: str) -> Unverified:
    return Unverified("unfit_base", message, hint)
