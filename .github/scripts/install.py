"""Installs the harness beside the packages of the Python that runs this file. For action.yml."""

import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[2]


def writable_python() -> str:
    """pip may not add to a system's own Python, so that one is used through an environment on top of it."""
    if sys.prefix != sys.base_prefix or not Path(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED").exists():
        return sys.executable
    folder = tempfile.mkdtemp(prefix="harness-", dir=os.environ.get("RUNNER_TEMP"))
    subprocess.run([sys.executable, "-m", "venv", "--system-site-packages", folder], check=True)
    return os.path.join(folder, "bin", "python")


def torch_to_install() -> str | None:
    if version := os.environ.get("INPUT_TORCH", "").strip():
        return f"torch=={version}"
    if importlib.util.find_spec("torch"):
        return None
    pins = (PROJECT / "constraints.txt").read_text().splitlines()
    return next(pin for pin in pins if pin.startswith("torch=="))


def main() -> None:
    python = writable_python()
    pip_install = [python, "-m", "pip", "install", "--quiet"]
    if torch := torch_to_install():
        index = os.environ.get("INPUT_TORCH_INDEX", "").strip()
        subprocess.run([*pip_install, "pip>=23.2"], check=True)  # an older one rejects some wheels on PyTorch's index
        subprocess.run([*pip_install, *([f"--index-url={index}"] if index else []), torch], check=True)
    subprocess.run([*pip_install, str(PROJECT)], check=True)
    with open(os.environ["GITHUB_OUTPUT"], "a") as outputs:
        print(f"python={python}", file=outputs)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError:
        sys.exit("error: the harness could not be installed; the cause is above. It needs Python 3.10 or later.")
