"""The commands and their options. Each imports what it needs when it runs, so that `--help` answers at once."""

import os
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from harness.errors import UsageError

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog="Exit codes: 0 passed, 1 a check failed, 2 wrong scenario or command line, 3 not verified, "
    "4 the harness failed, 130 or 143 interrupted.",
)


class Launcher(str, Enum):
    local = "local"
    docker = "docker"


class Backend(str, Enum):
    gloo = "gloo"
    nccl = "nccl"
    auto = "auto"


class Switch(str, Enum):
    auto = "auto"
    on = "on"
    off = "off"


class Schema(str, Enum):
    scenario = "scenario"
    summary = "summary"
    rank = "rank"


Scenarios = Annotated[list[str], Argument(metavar="SCENARIO", help="Scenario files, or folders of them.")]
Out = Annotated[
    Path | None, Option("--out", metavar="DIR", help="Where results go. Default: a new folder under results/.")
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Set a scenario key: dotted key, YAML value. May be repeated."),
]
Jobs = Annotated[list[str] | None, Option("--job", metavar="NAME", help="Only this job. May be repeated.")]
Checks = Annotated[list[str] | None, Option("--checks", metavar="A,B", help="Only these checks, and liveness.")]
Baseline = Annotated[Path | None, Option("--baseline", metavar="DIR", help="Earlier results to compare with.")]
CudaOnCpu = Annotated[
    Switch | None,
    Option(case_sensitive=False, help="Whether the CPU stands in for CUDA. Default: auto, if the script needs it."),
]
Duration = Annotated[str | None, Option(metavar="T", help="Repeat the checks for this long, as in 8h.")]
Strict = Annotated[bool, Option("--strict", help="Let warnings fail.")]
Accept = Annotated[
    list[str] | None,
    Option(
        "--accept", metavar="CHECK:CODE", help="This finding, or reason for unverified, is intended. May be repeated."
    ),
]


def dispatch(arguments: Sequence[str]) -> int:
    """Runs one command line, and returns its exit code."""
    try:
        app(args=_with_command(list(arguments)), prog_name="harness")
    except SystemExit as ending:
        return int(ending.code or 0)
    return 0


def _with_command(arguments: list[str]) -> list[str]:
    """`run` may be left out before a path, and before options that a path follows."""
    first = arguments[0] if arguments else "--help"
    if first.endswith(".py") and not first.startswith("-"):
        raise UsageError(f"{first} is a script, not a scenario; to check it, use: harness check {first}")
    takes_path = first.startswith("--") and first not in ("--help", "--version")
    if first in (".", "..") or any(_is_path(word) for word in (arguments if takes_path else [first])):
        return ["run", *arguments]
    if first not in _commands() and os.path.isdir(first):
        raise UsageError(f"{first} is no command; to run the scenarios in that folder, use: harness run {first}")
    return arguments


def _commands() -> set[str]:
    return {command.name or getattr(command.callback, "__name__", "") for command in app.registered_commands}


def _is_path(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) or "/" in word


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"harness {version('distributed-harness')}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def _harness(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Says whether a distributed PyTorch set-up is right, and where it first goes wrong.

    \b
      harness check train.py     check a training script, unmodified
      harness scenario.yaml      run a scenario
    """


@app.command()
def run(
    scenarios: Scenarios,
    out: Out = None,
    overrides: Overrides = None,
    jobs: Jobs = None,
    checks: Checks = None,
    launcher: Annotated[Launcher, Option(case_sensitive=False, help="What starts the nodes.")] = Launcher.local,
    baseline: Baseline = None,
    strict: Strict = False,
    accept: Accept = None,
    cuda_on_cpu: CudaOnCpu = None,
    duration: Duration = None,
) -> None:
    """Run scenarios. `run` may be left out before a path."""
    from harness.checks import CATALOG
    from harness.cli.running import check_names, execute
    from harness.scenario import load_jobs

    keys = {"cuda_on_cpu": cuda_on_cpu and cuda_on_cpu.value, "duration": duration}
    found = load_jobs(
        scenarios,
        CATALOG,
        overrides=[*(overrides or ()), *(f"{key}={value}" for key, value in keys.items() if value is not None)],
        only=jobs or (),
        checks=check_names(checks),
        strict=strict,
        accept=accept or (),
    )
    raise typer.Exit(execute(found, out, launcher.value, baseline))


@app.command(context_settings={"allow_interspersed_args": False})
def check(
    script: Annotated[str, Argument(metavar="SCRIPT", help="A training script, for torchrun or with mp.spawn.")],
    args: Annotated[list[str] | None, Argument(metavar="ARGS", help="The script's own arguments.")] = None,
    world_size: Annotated[
        str | None, Option(metavar="N", help="The number of ranks, or auto for one on each GPU. Default: 2.")
    ] = None,
    backend: Annotated[
        Backend | None, Option(case_sensitive=False, help="Default: auto, which uses the GPUs if there are any.")
    ] = None,
    checks: Checks = None,
    steps: Annotated[int | None, Option(metavar="K", help="Stop after K optimizer steps. Default: 20.")] = None,
    global_batch: Annotated[int | None, Option(metavar="B", help="Samples in one step, over all ranks.")] = None,
    timeout: Annotated[str | None, Option(metavar="T", help="The longest without progress. Default: 2m.")] = None,
    out: Out = None,
    overrides: Overrides = None,
    jobs: Jobs = None,
    baseline: Baseline = None,
    strict: Strict = False,
    accept: Accept = None,
    cuda_on_cpu: CudaOnCpu = None,
    duration: Duration = None,
    is_module: Annotated[bool, Option("-m", "--module", help="SCRIPT names a module, as with python -m.")] = False,
) -> None:
    """Check a training script, with no YAML.

    All that follows SCRIPT is the script's. It may hold {seed}, {world_size}, {global_batch}, {per_rank_batch}
    and {steps}. The default checks are replicas, repeatable, parity, data, finite, updates, randomness,
    evaluation, files and throughput.
    """
    from harness.checks import CATALOG
    from harness.cli.running import check_names, execute
    from harness.scenario import script_job

    found = script_job(
        script,
        args or (),
        CATALOG,
        world_size=world_size,
        checks=check_names(checks),
        steps=steps,
        global_batch=global_batch,
        timeout=timeout,
        overrides=overrides or (),
        only=jobs or (),
        strict=strict,
        accept=accept or (),
        is_module=is_module,
        cuda_on_cpu=cuda_on_cpu.value if cuda_on_cpu else None,
        backend=backend.value if backend else None,
        duration=duration,
    )
    raise typer.Exit(execute(found, out, Launcher.local.value, baseline))


@app.command("list")
def list_jobs(
    scenarios: Scenarios,
    as_json: Annotated[bool, Option("--json", help="Print a matrix for GitHub Actions.")] = False,
    backends: Annotated[
        list[Backend] | None, Option("--backend", case_sensitive=False, help="Only its jobs. May be repeated.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Validate scenarios, and list their jobs."""
    from harness.checks import CATALOG
    from harness.cli.listing import github_matrix, on_backends, table
    from harness.scenario import load_jobs

    jobs = load_jobs(scenarios, CATALOG, overrides=overrides or ())
    jobs = on_backends(jobs, [backend.value for backend in backends or Backend])
    print(github_matrix(jobs) if as_json else table(jobs))


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR", help="Folders of earlier results.")],
    expect: Annotated[
        Path | None, Option(metavar="MATRIX.json", help="From `list --json`: each of its jobs must have results.")
    ] = None,
    out: Out = None,
) -> None:
    """Merge earlier results into one report."""
    from harness.cli.running import present
    from harness.report import merge

    raise typer.Exit(present(*merge(folders, expect=expect, out=out)))


@app.command()
def init(
    script: Annotated[Path | None, Argument(metavar="SCRIPT", help="A training script for it to check.")] = None,
    out: Annotated[Path, Option("--out", metavar="FILE", help="The file to write.")] = Path("scenario.yaml"),
) -> None:
    """Write a commented scenario to start from. It overwrites nothing."""
    from harness.cli.starter import write_starter

    print(write_starter(out, script))


@app.command()
def doctor(as_json: Annotated[bool, Option("--json", help="Print JSON, for programs.")] = False) -> None:
    """Say what this machine can run, and how to mend what it cannot.

    Exits 1 if it finds a problem. Having no GPU or no Docker is not one.
    """
    from harness.cli.streams import plain
    from harness.doctor import diagnose, examine, render, render_json

    diagnoses = diagnose(examine())
    print(render_json(diagnoses) if as_json else plain(render(diagnoses)))
    raise typer.Exit(any(diagnosis.state == "PROBLEM" for diagnosis in diagnoses))


@app.command()
def schema(
    of: Annotated[
        Schema | None,
        Argument(metavar="scenario|summary|rank", case_sensitive=False, help="Default: all three, keyed by name."),
    ] = None,
) -> None:
    """Print the JSON Schemas of scenarios, summary.json and rank-N.json."""
    import json

    from harness.cli.schemas import schemas

    print(json.dumps(schemas()[of.value] if of else schemas(), indent=2))
