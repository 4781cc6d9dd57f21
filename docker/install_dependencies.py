"""Adds the harness's dependencies to an image, and keeps the packages that it has: they are what is under test."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path


def installed() -> dict[str, str]:
    """Of two on the path, the first counts."""
    return {canonical(one.name): one.version for one in reversed(list(metadata.distributions())) if one.name}


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def install(constraints: list[str]) -> bool:
    Path("pins.txt").write_text("\n".join(constraints))
    command = [sys.executable, "-m", "pip", "install", "--constraint", "pins.txt", "--editable", "."]
    return subprocess.run(command).returncode == 0


def main() -> None:
    before = installed()
    kept = [f"{name}==={version}" for name, version in before.items()]
    pins = [line for line in Path("constraints.txt").read_text().splitlines() if "==" in line]
    missing = [pin for pin in pins if canonical(pin.partition("==")[0]) not in before]
    # The tested versions where they fit, then any that fit. Only a package that is too old is replaced, never torch.
    if not (install(kept + missing) or install(kept) or install([f"torch==={before['torch']}"])):
        sys.exit("The harness's dependencies could not be installed; pip has said why above.")
    after = installed()
    for name in sorted(name for name in before if after.get(name) != before[name]):
        print(f"WARNING: {name} {before[name]} is too old for the harness, and was replaced by {after.get(name)}.")


if __name__ == "__main__":
    main()
