"""The commands and their options. Each imports what it needs when it runs, so that `--help` answers at once."""

import os
from collections.abc import Sequence
from enum import Enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from harness.cli import live
from harness.cli.streams import show
from harness.errors import UsageError

if TYPE_CHECKING:
    from harness.scenario.job import Job

app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    epilog=(
        "Exit codes: 0 passed, 1 a check failed, 2 the scenario or command line is wrong, "
        "3 something could not be verified, 4 the harness itself failed, 130 or 143 interrupted."
    ),
)


class LauncherName(str, Enum):
    local = "local"
    docker = "docker"


class BackendName(str, Enum):
    gloo = "gloo"
    nccl = "nccl"
    auto = "auto"


class CudaOnCpuChoice(str, Enum):
    auto = "auto"
    on = "on"
    off = "off"


class SchemaName(str, Enum):
    scenario = "scenario"
    summary = "summary"
    rank = "rank"


ScenariosArgument = Annotated[
    list[str], Argument(metavar="SCENARIO", help="Scenario files, folders of them, or - for standard input.")
]
OutOption = Annotated[
    Path | None, Option("--out", metavar="DIR", help="The folder for the results. Default: a new one under results/.")
]
OverridesOption = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="KEY=VALUE", help="Set a scenario key, as in workload.steps=5. VALUE is YAML. May be repeated."
    ),
]
JobsOption = Annotated[
    list[str] | None,
    Option("--job", metavar="NAME", help="Run only this job, as `harness list` names it. May be repeated."),
]
ChecksOption = Annotated[
    list[str] | None,
    Option(
        "--checks",
        metavar="A,B",
        help="Run only these checks, as in replicas,parity. Crashes and hangs are always reported.",
    ),
]
BaselineOption = Annotated[
    Path | None, Option("--baseline", metavar="DIR", help="Compare with the results of an earlier run, in this folder.")
]
CudaOnCpuOption = Annotated[
    CudaOnCpuChoice | None,
    Option(
        case_sensitive=False,
        help=(
            "Run a script's CUDA calls on the CPU. Default: auto, which does so if the script needs a GPU and there is"
            " none."
        ),
    ),
]
DurationOption = Annotated[
    str | None, Option(metavar="TIME", help="Repeat the checks with new seeds for this long, as in 30m or 8h.")
]
WatchOption = Annotated[bool, Option("--watch", help="Keep running, and check again whenever your files change.")]
StrictOption = Annotated[bool, Option("--strict", help="Treat warnings as failures.")]
AcceptOption = Annotated[
    list[str] | None,
    Option(
        "--accept",
        metavar="CHECK:CODE",
        help=(
            "Report this problem, but do not fail because of it. The output shows each problem's CHECK:CODE in "
            "brackets. May be repeated."
        ),
    ),
]
AllowWriteOption = Annotated[
    list[str] | None,
    Option("--allow-write", metavar="PATH", help="Let the script's writes below this path be real. May be repeated."),
]
AllowHostOption = Annotated[
    list[str] | None,
    Option("--allow-host", metavar="HOST", help="Send all of the script's requests to this host. May be repeated."),
]
ThoroughOption = Annotated[
    bool,
    Option("--thorough", help="Add slower trials: 3 ranks, a restart on fewer, kills during a save, and rare batches."),
]
ResumeArgsOption = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        help="What makes the script resume, if the harness cannot find that out. {checkpoint} is the saved path.",
    ),
]
ScriptArgument = Annotated[
    str, Argument(metavar="SCRIPT", help="A training script that torchrun would start, or that calls mp.spawn.")
]
ArgsArgument = Annotated[list[str] | None, Argument(metavar="ARGS", help="The script's own arguments.")]
WorldSizeOption = Annotated[
    str | None, Option(metavar="N", help="The number of ranks, or auto for one on each GPU. Default: 2.")
]
BackendOption = Annotated[
    BackendName | None,
    Option(
        case_sensitive=False,
        help="The torch.distributed backend. Default: auto, which uses the GPUs if there are any.",
    ),
]
StepsOption = Annotated[int | None, Option(metavar="K", help="Stop after K optimizer steps. Default: 20.")]
GlobalBatchOption = Annotated[
    int | None,
    Option(
        metavar="B",
        help=(
            "The number of samples in one step, over all ranks. It fills {global_batch} and {per_rank_batch} in ARGS."
        ),
    ),
]
TimeoutOption = Annotated[
    str | None,
    Option(metavar="TIME", help="Report a hang after this long without a step, batch or collective. Default: 2m."),
]
ModuleOption = Annotated[bool, Option("-m", "--module", help="SCRIPT names a module, as with python -m.")]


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
        raise UsageError(f"{first} is not a command; to run the scenarios in that folder, use: harness run {first}")
    return arguments


def _with_options(overrides: list[str] | None, thorough: bool, resume_args: str | None) -> list[str]:
    import json

    of_resume = (
        [] if resume_args is None else [f"checks.resume.resume_args={json.dumps(resume_args, ensure_ascii=False)}"]
    )
    return [*(overrides or ()), *["thorough=true"] * thorough, *of_resume]


def _commands() -> set[str]:
    return {command.name or getattr(command.callback, "__name__", "") for command in app.registered_commands}


def _is_path(word: str) -> bool:
    return word.lower().endswith((".yaml", ".yml")) or "/" in word


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        show(f"harness {version('distributed-harness')}")
        raise typer.Exit


@app.callback(no_args_is_help=True)
def _harness(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Check whether a distributed PyTorch script or machine works correctly, and find where it first goes wrong.

    \b
      harness check train.py     check a training script, unedited
      harness diff train.py      say whether your changes altered its training
      harness scenario.yaml      run the checks that a YAML file lists
    """


@app.command()
def run(
    scenarios: ScenariosArgument,
    out: OutOption = None,
    overrides: OverridesOption = None,
    jobs: JobsOption = None,
    checks: ChecksOption = None,
    launcher: Annotated[
        LauncherName,
        Option(
            case_sensitive=False, help="Start the ranks as local processes, or in a Docker container for each node."
        ),
    ] = LauncherName.local,
    baseline: BaselineOption = None,
    strict: StrictOption = False,
    accept: AcceptOption = None,
    allow_write: AllowWriteOption = None,
    allow_host: AllowHostOption = None,
    cuda_on_cpu: CudaOnCpuOption = None,
    duration: DurationOption = None,
    watch: WatchOption = False,
    thorough: ThoroughOption = False,
    resume_args: ResumeArgsOption = None,
) -> None:
    """Run the checks that scenario files list.

    A scenario is a YAML file that says what to train, on how many ranks, and what to check; `harness init` writes
    one. If it lists several values for a key, each combination of values runs as one job.

    The word `run` may be left out, as in `harness scenario.yaml`.
    """
    from harness.cli.running import check_names, execute

    if watch and "-" in scenarios:
        raise UsageError("--watch cannot read standard input a second time; save the scenario as a file")

    def load() -> "Sequence[Job]":
        from harness.checks.catalog import CHECKS
        from harness.scenario import load_jobs

        return load_jobs(
            scenarios,
            CHECKS,
            overrides=_with_options(overrides, thorough, resume_args),
            flags={"cuda_on_cpu": cuda_on_cpu.value if cuda_on_cpu else None, "duration": duration},
            only=jobs or (),
            checks=check_names(checks),
            strict=strict,
            accept=accept or (),
            allow_write=allow_write or (),
            allow_host=allow_host or (),
        )

    raise typer.Exit(execute(load, out, launcher.value, baseline, watch, early_servers=1))


@app.command(context_settings={"allow_interspersed_args": False})
def check(
    context: typer.Context,
    script: ScriptArgument,
    args: ArgsArgument = None,
    world_size: WorldSizeOption = None,
    backend: BackendOption = None,
    checks: ChecksOption = None,
    steps: StepsOption = None,
    global_batch: GlobalBatchOption = None,
    timeout: TimeoutOption = None,
    out: OutOption = None,
    overrides: OverridesOption = None,
    jobs: JobsOption = None,
    baseline: BaselineOption = None,
    strict: StrictOption = False,
    accept: AcceptOption = None,
    allow_write: AllowWriteOption = None,
    allow_host: AllowHostOption = None,
    cuda_on_cpu: CudaOnCpuOption = None,
    duration: DurationOption = None,
    watch: WatchOption = False,
    thorough: ThoroughOption = False,
    resume_args: ResumeArgsOption = None,
    is_module: ModuleOption = False,
) -> None:
    """Check a training script, without a scenario file.

    Put the harness's options before SCRIPT, because everything after it is passed to the script. In those
    arguments, {seed}, {world_size}, {global_batch}, {per_rank_batch} and {steps} are replaced by their values.

    By default it checks that all ranks keep the same weights, that a second run repeats the first, that the ranks
    compute what one process computes, and more. `harness init SCRIPT` writes a file that names every default check.
    """
    from harness.cli.running import check_names, execute, warn_of_misplaced_options

    if args and not is_module:
        warn_of_misplaced_options(Path(script), args, {name for one in context.command.params for name in one.opts})

    def load() -> "Sequence[Job]":
        from harness.checks.catalog import CHECKS
        from harness.scenario import script_job

        return script_job(
            script,
            args or (),
            CHECKS,
            world_size=world_size,
            checks=check_names(checks),
            steps=steps,
            global_batch=global_batch,
            timeout=timeout,
            overrides=_with_options(overrides, thorough, resume_args),
            only=jobs or (),
            strict=strict,
            accept=accept or (),
            allow_write=allow_write or (),
            allow_host=allow_host or (),
            is_module=is_module,
            cuda_on_cpu=cuda_on_cpu.value if cuda_on_cpu else None,
            backend=backend.value if backend else None,
            duration=duration,
        )

    raise typer.Exit(execute(load, out, LauncherName.local.value, baseline, watch, early_servers=2))


@app.command(context_settings={"allow_interspersed_args": False})
def diff(
    context: typer.Context,
    script: ScriptArgument,
    args: ArgsArgument = None,
    base: Annotated[
        str | None, Option(metavar="REV", help="Compare with this git revision. Default: HEAD, if no base is given.")
    ] = None,
    base_python: Annotated[
        str | None, Option(metavar="PATH", help="Run the base with this Python. It needs torch, but not the harness.")
    ] = None,
    base_image: Annotated[str | None, Option(metavar="NAME", help="Run the base in this container image.")] = None,
    base_args: Annotated[
        str | None, Option(metavar="TEXT", help="Give the base these arguments in place of ARGS.")
    ] = None,
    world_size: WorldSizeOption = None,
    backend: BackendOption = None,
    steps: StepsOption = None,
    global_batch: GlobalBatchOption = None,
    timeout: TimeoutOption = None,
    out: OutOption = None,
    overrides: OverridesOption = None,
    jobs: JobsOption = None,
    strict: StrictOption = False,
    accept: AcceptOption = None,
    allow_write: AllowWriteOption = None,
    allow_host: AllowHostOption = None,
    cuda_on_cpu: CudaOnCpuOption = None,
    watch: WatchOption = False,
    is_module: ModuleOption = False,
) -> None:
    """Say whether a commit, an upgrade or a flag changed the training.

    The script is compared with its base step by step. It is identical, equal up to rounding, or changed, and a change
    is named by its step, operator and line. Speed and memory are given as ratios, and fail only with --strict.
    """
    from harness.cli.diff import diff as compare
    from harness.cli.running import warn_of_misplaced_options

    if args and not is_module:
        warn_of_misplaced_options(Path(script), args, {name for one in context.command.params for name in one.opts})
    code = compare(
        script,
        args or (),
        {"base": base, "base_python": base_python, "base_image": base_image, "base_args": base_args},
        overrides or (),
        out,
        watch,
        world_size=world_size,
        steps=steps,
        global_batch=global_batch,
        timeout=timeout,
        only=jobs or (),
        strict=strict,
        accept=accept or (),
        allow_write=allow_write or (),
        allow_host=allow_host or (),
        is_module=is_module,
        cuda_on_cpu=cuda_on_cpu.value if cuda_on_cpu else None,
        backend=backend.value if backend else None,
    )
    raise typer.Exit(code)


app.command(context_settings={"allow_interspersed_args": False})(live.monitor)
app.command()(live.diagnose)


@app.command("list")
def list_jobs(
    scenarios: ScenariosArgument,
    as_json: Annotated[bool, Option("--json", help="Print the jobs as a matrix for GitHub Actions.")] = False,
    backends: Annotated[
        list[BackendName] | None,
        Option(
            "--backend",
            metavar="gloo|nccl|auto",
            case_sensitive=False,
            help="List only the jobs with this backend. May be repeated.",
        ),
    ] = None,
    overrides: OverridesOption = None,
) -> None:
    """Validate scenarios and list their jobs, without running them."""
    from harness.checks.catalog import CHECKS
    from harness.cli.listing import github_matrix, on_backends, table
    from harness.scenario import load_jobs

    jobs = load_jobs(scenarios, CHECKS, overrides=overrides or ())
    jobs = on_backends(jobs, [backend.value for backend in backends or BackendName])
    show(github_matrix(jobs) if as_json else table(jobs))


@app.command()
def report(
    folders: Annotated[list[Path], Argument(metavar="DIR", help="Folders of earlier results.")],
    expect: Annotated[
        Path | None,
        Option(
            metavar="MATRIX.json",
            help="A file with the output of `harness list --json`. A job in it that has no results fails.",
        ),
    ] = None,
    out: OutOption = None,
) -> None:
    """Merge earlier results into one report."""
    from harness.cli.running import present
    from harness.report import merge

    raise typer.Exit(present(*merge(folders, expect=expect, out=out, join=live.join_diagnoses)))


@app.command()
def explain(
    code: Annotated[
        str, Argument(metavar="CODE", help="As the output shows it in brackets, or a check's name for all its codes.")
    ],
) -> None:
    """Print the cause and the remedy of a code, such as replicas:replicas_differ."""
    from harness.cli import explaining

    show(explaining.explain(code))


@app.command()
def init(
    script: Annotated[
        Path | None,
        Argument(metavar="SCRIPT", help="The training script that the scenario will check. Default: a built-in model."),
    ] = None,
    out: Annotated[Path, Option("--out", metavar="FILE", help="The file to write.")] = Path("scenario.yaml"),
) -> None:
    """Write a commented scenario file to start from.

    An existing file is never overwritten.
    """
    from harness.cli.starter import write_starter

    show(write_starter(out, script))


@app.command()
def doctor(as_json: Annotated[bool, Option("--json", help="Print the result as JSON.")] = False) -> None:
    """Say what this machine can run, and how to fix what it cannot.

    The exit code is 1 if there is a problem. Having no GPU or no Docker is not a problem.
    """
    from harness.doctor import diagnose, gather_facts, render, render_json
    from harness.report.text import printable

    diagnoses = diagnose(gather_facts())
    show(render_json(diagnoses) if as_json else printable(render(diagnoses)))
    raise typer.Exit(any(diagnosis.state == "PROBLEM" for diagnosis in diagnoses))


@app.command()
def schema(
    of: Annotated[
        SchemaName | None,
        Argument(
            metavar="NAME",
            case_sensitive=False,
            help="scenario, summary (for summary.json) or rank (for rank-N.json). Default: all three, in one object.",
        ),
    ] = None,
) -> None:
    """Print the JSON Schemas of scenarios and of result files."""
    import json

    from harness.cli.schemas import schemas

    show(json.dumps(schemas()[of.value] if of else schemas(), indent=2))
