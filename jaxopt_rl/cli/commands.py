"""The commands and their flags."""

import functools
import inspect
import os
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import jaxopt_rl
from jaxopt_rl.cli import interruptions
from jaxopt_rl.cli.grammar import parse_collection
from jaxopt_rl.files.options import FLAGS, flag_of

app = typer.Typer(
    help="Optimistic exploration in episodic RL, with exact regret over thousands of seeds.",
    epilog="Name an agent or an environment as NAME[:key=value,...]. A list, such as "
    "scale=[0.01,0.1], is a grid. NAME is built in (see `list`), a dotted import path, or a "
    "model file.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Continuing = Annotated[bool, Option("--continuing", help=FLAGS["continuing"].help)]
Out = Annotated[Path | None, Option(help="A folder for results and checkpoints. Rerun to resume.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Discard what the folder holds.")]
Refresh = Annotated[bool, Option("--refresh", help="Compute again only the cells that changed.")]
Shard = Annotated[str | None, Option(metavar="I/N", help="Run part I of N, counted from 0.")]
DryRun = Annotated[bool, Option("--dry-run", help="Print the size of the job and stop.")]
Diagnostics = Annotated[bool, Option("--diagnostics", help="Record the regret bound's terms.")]
Tune = Annotated[bool, Option("--tune", help="Try a grid for each scale that is not given.")]
Distributed = Annotated[bool, Option("--distributed", help="Join other hosts. It needs --out.")]
Budget = Annotated[
    int | None, Option(help="The most episodes ever to be run: the K in the widths.")
]
TileSize = Annotated[int | None, Option(help="Runs that advance together; suits the hardware.")]
Engine = Annotated[str | None, Option(help="kernel or xla. By default the kernel, where it can.")]
Device = Annotated[str | None, Option(help="cpu or gpu. By default the GPUs, for a wide job.")]
Period = Annotated[float, Option(help="The time between checkpoints.")]


def _with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """In place of the command's `model`, a flag for each option of `load_mdp`."""

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        model = {}
        for name, flag in FLAGS.items():
            value = given.pop(name)
            if flag.type == list[str] and value:  # the flag may be repeated
                model[name] = parse_collection(",".join(value))
            elif flag.type != list[str] and value is not None and value is not False:
                model[name] = value
        command(**given, model=model)

    parameters = list(inspect.signature(command).parameters.values())
    place = [parameter.name for parameter in parameters].index("model")
    parameters[place : place + 1] = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=False if flag.type is bool else None,
            annotation=Annotated[
                flag.type | None, Option(flag_of(name), help=flag.help, metavar=flag.metavar)
            ],
        )
        for name, flag in FLAGS.items()
    ]
    with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return with_flags


def _show_version(asked: bool) -> None:
    if asked:
        print(f"jaxopt-rl {jaxopt_rl.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_show_version, help="Print it.")] = False,
) -> None:
    pass


@app.command()
@_with_model_flags
def run(
    envs: Annotated[list[str], Argument(metavar="ENV...", help="Environments or model files.")],
    agent: Annotated[list[str], Option(help="An agent. Repeat it to compare several.")],
    seeds: Annotated[int, Option(help="How many runs of each agent.")] = 256,
    episodes: Annotated[int, Option(help="Episodes in each run; if continuing, steps.")] = 1000,
    records: Annotated[int, Option(help="How many episodes to record.")] = 200,
    spacing: Annotated[str, Option(help="Of the records: linear or log.")] = "linear",
    budget: Budget = None,
    *,
    model: dict[str, Any],
    tune: Tune = False,
    diagnostics: Diagnostics = False,
    engine: Engine = None,
    device: Device = None,
    tile_size: TileSize = None,
    out: Out = None,
    refresh: Refresh = False,
    overwrite: Overwrite = False,
    shard: Shard = None,
    distributed: Distributed = False,
    checkpoint_seconds: Period = 30.0,
    dry_run: DryRun = False,
) -> None:
    """Compare agents: print a table, and with --out write a plot and the results."""
    from jaxopt_rl.cli import launch, names

    launch.start_jax(distributed, out)
    job = {
        "agents": names.merge(names.agents(*names.parse(text), tune=tune) for text in agent),
        "envs": names.environments(envs, model),
        "seeds": seeds,
        "num_episodes": episodes,
        "records": records,
        "spacing": spacing,
        "budget": budget,
        "tune": tune,
        "diagnostics": diagnostics,
        "tile_size": tile_size,
        **_given(engine=engine, device=device),
    }
    job |= _given(
        out=out, refresh=refresh, overwrite=overwrite, checkpoint_seconds=checkpoint_seconds
    )
    launch.launch(job, shard, dry_run)


@app.command()
def sweep(
    experiment: Annotated[Path, Argument(help="An experiment file (TOML).")],
    out: Out = None,
    seeds: Annotated[int | None, Option(help="In place of the file's.")] = None,
    episodes: Annotated[
        int | None, Option(help="In place of the file's. If continuing, it counts steps.")
    ] = None,
    budget: Budget = None,
    continuing: Continuing = False,
    tune: Tune = False,
    diagnostics: Diagnostics = False,
    engine: Engine = None,
    device: Device = None,
    tile_size: TileSize = None,
    refresh: Refresh = False,
    overwrite: Overwrite = False,
    shard: Shard = None,
    distributed: Distributed = False,
    checkpoint_seconds: Period = 30.0,
    dry_run: DryRun = False,
) -> None:
    """Run an experiment file."""
    from jaxopt_rl.cli import experiments, launch

    launch.start_jax(distributed, out)
    job = experiments.read(experiment, continuing, tune)
    job |= _given(seeds=seeds, num_episodes=episodes, budget=budget, tile_size=tile_size)
    job |= _given(engine=engine, device=device)
    job["diagnostics"] |= diagnostics
    job |= _given(
        out=out, refresh=refresh, overwrite=overwrite, checkpoint_seconds=checkpoint_seconds
    )
    launch.launch(job, shard, dry_run)


@app.command()
def report(
    folders: Annotated[
        list[Path], Argument(metavar="FOLDER...", help="Each a sweep's --out. They are joined.")
    ],
    out: Annotated[
        Path | None, Option(help="Where to write. By default, the first folder.")
    ] = None,
    variable: Annotated[
        list[str] | None, Option(help="A variable to show beside regret. By default, all.")
    ] = None,
    over: Annotated[
        list[str] | None, Option(help="An option to tune. By default, all that were swept.")
    ] = None,
    by: Annotated[
        str | None, Option(help="The variable to tune by. By default, simple regret or regret.")
    ] = None,
    maximize: Annotated[bool, Option("--maximize", help="Tune for its highest mean.")] = False,
    band: Annotated[str, Option(help="Around each line: mean, quantiles or none.")] = "mean",
    color: Annotated[
        list[str] | None, Option(metavar="AGENT=COLOR", help="An agent's colour.")
    ] = None,
    label: Annotated[
        list[str] | None, Option(metavar="AGENT=TEXT", help="Its name, with any $mathematics$.")
    ] = None,
    width: Annotated[float | None, Option(help="Of each figure, in inches.")] = None,
    no_title: Annotated[bool, Option("--no-title", help="Figures without headings.")] = False,
    worst: Annotated[
        float | None, Option(help="Add the mean of this share of the worst seeds, as 0.01.")
    ] = None,
    below: Annotated[
        list[float] | None, Option(help="An accuracy to time. By default, a range of them.")
    ] = None,
) -> None:
    """Write figures, tables and one HTML page into a results folder."""
    from jaxopt_rl.reports.report import write_report

    data = jaxopt_rl.load_results(folders)
    folder = (out or (folders[0].parent if folders[0].is_file() else folders[0])).expanduser()
    folder.mkdir(parents=True, exist_ok=True)
    options: dict[str, Any] = {
        "variables": variable or (),
        "over": over or (),
        "below": below or (),
        "worst": worst,
        "title": not no_title,
        "band": None if band.lower() == "none" else band,
        "colors": color or (),
        "labels": label or (),
    }
    print(write_report(data, folder, by=by, maximize=maximize or None, width=width, **options))
    print(f"\nWrote {folder / 'report.html'}, with its figures and tables beside it.")


@app.command()
@_with_model_flags
def solve(
    env: Annotated[str, Argument(help="An environment or a model file.")],
    *,
    model: dict[str, Any],
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the whole policy.")] = False,
) -> None:
    """Show what was read, the optimal value and policy, and how hard the MDP is."""
    from jaxopt_rl.cli import describe, names

    (label, mdp), *others = names.environments([env], model).items()
    if others:
        raise ValueError(f"solve takes one MDP, but {env} is a grid of {len(others) + 1}.")
    found, negated = jaxopt_rl.describe(mdp), names.has_costs(label)
    if as_json:
        print(describe.as_json(found, negated))
    else:
        print(describe.render(found, negated))


@app.command()
def offline(
    log: Annotated[Path, Argument(metavar="LOG", help="A table with a row for each step.")],
    horizon: Annotated[int | None, Option(help="The steps to plan for.")] = None,
    reward_range: Annotated[
        str | None, Option(metavar="LOW,HIGH", help="What a step can pay. By default, as observed.")
    ] = None,
    initial: Annotated[
        str | None, Option(help="The start state's label. By default, as the log's episodes start.")
    ] = None,
    agent: Annotated[
        str, Option(help="Gives the sets. kl_ucrl:scale=0 gives the plug-in estimate.")
    ] = "kl_ucrl",
    pooled: Annotated[bool, Option("--pooled", help="The log's stages are all alike.")] = False,
    terminal: Annotated[list[str] | None, Option(help=FLAGS["terminal"].help)] = None,
    names: Annotated[
        list[str] | None, Option(help="The log's own headers, as reward=profit, or all in order.")
    ] = None,
    ignore: Annotated[list[str] | None, Option(help="Columns to skip.")] = None,
    where: Annotated[list[str] | None, Option(help="Keep only these rows, as machine=1.")] = None,
    costs: Annotated[bool | None, Option("--costs/--no-costs", help=FLAGS["costs"].help)] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON, with the whole policy.")] = False,
) -> None:
    """Read a log of steps, and show the policy whose certified value is highest."""
    from jaxopt_rl.cli import names as registry
    from jaxopt_rl.cli.offline import findings, render

    chosen, *others = registry.agents(*registry.parse(agent)).values()
    if others:
        raise ValueError(f"offline takes one agent, but {agent} is a grid of {len(others) + 1}.")
    lists = {"terminal": terminal, "names": names, "ignore": ignore, "where": where}
    options = {name: parse_collection(",".join(x)) for name, x in lists.items() if x}
    if reward_range is not None:
        options["reward_range"] = parse_collection(reward_range)
    options |= _given(horizon=horizon, initial=initial, pooled=pooled, costs=costs)
    print(render(findings(jaxopt_rl.load_log(log, **options), chosen, bool(costs)), as_json))


@app.command("list")
def list_names() -> None:
    """List the built-in agents and environments, with their options."""
    from jaxopt_rl.cli import names

    print(names.catalogue())


@app.command()
def doctor() -> None:
    """Name the devices, check each engine on each, and say what to install for the rest."""
    from jaxopt_rl.cli import doctor, launch

    launch.start_jax()
    raise typer.Exit(0 if doctor.examine() else 1)


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _notice(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Note: {message}", file=sys.stderr)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # XLA logs a false alarm about processor features for each program that it finds in the cache.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    warnings.showwarning = _notice
    interruptions.leave_on_signals()
    try:
        app(prog_name="jaxopt-rl")
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        sys.exit(f"Error: {place}{error.strerror or error}")
    except MemoryError as error:
        sys.exit(
            f"Error: out of memory ({error or 'on the host'}). Lower --seeds, --records or "
            "--tile-size, or the model's size. What was saved is intact."
        )
    except ValueError as error:
        sys.exit(f"Error: {error}")
