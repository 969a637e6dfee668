"""Loading and saving MDPs, in the format that the file's suffix names."""

import inspect
import os
import tempfile
import typing
import warnings
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

from jaxopt_rl.core import checks
from jaxopt_rl.files import archive, array_model, containers, csv_model, csv_writing, rewards
from jaxopt_rl.files.csv_text import SEPARATORS
from jaxopt_rl.files.options import NO_HORIZON, LoadOptions, naming
from jaxopt_rl.files.source import ModelSource, to_mdp
from jaxopt_rl.mdp.model import MDP, check_single

P = ParamSpec("P")
# A file from `save_mdp` holds finished tables, so its reader gives the MDP itself.
READERS: dict[str, Callable[[Path, LoadOptions], ModelSource | MDP]] = {
    **dict.fromkeys(SEPARATORS, csv_model.read),
    **dict.fromkeys(containers.SUFFIXES, array_model.read),
}


def _with_keywords_of(
    record: Callable[P, Any],
) -> Callable[[Callable[..., MDP]], Callable[Concatenate[str | os.PathLike[str], P], MDP]]:
    """Show a record's fields in place of `**keywords`, to `help`, grids and type checkers."""

    def decorate(function: Any) -> Any:
        signature, types = inspect.signature(function), typing.get_type_hints(record)
        fields = inspect.signature(record).parameters.values()
        keywords = [field.replace(annotation=types[field.name]) for field in fields]
        function.__signature__ = signature.replace(
            parameters=[signature.parameters["path"], *keywords]
        )
        return function

    return decorate


@_with_keywords_of(LoadOptions)
def load_mdp(path: str | os.PathLike[str], **keywords: Any) -> MDP:
    """An MDP from a transition table, from NumPy or MATLAB arrays, or from `save_mdp`.

    Columns and keys are found by their usual names. If the file leaves its meaning open, the error
    names the option that settles it. So does that for any other column or key that could belong
    to the model. A reward of -inf forbids an action.

    Args:
        path: a .csv, .tsv, .npz, .npy or .mat file.
        horizon: needed unless the file gives one, which it then replaces, or it is continuing.
        initial: the start state's label in the file (MATLAB counts from 1), a dict from labels to
            probabilities, or a distribution. By default the file's own start, or its first state.
        layout: the axes of a transition array, as in `MDP.from_arrays`. It is needed where several
            orders fit the shape, or the next state's axis comes before the current one's.
        reward_layout: the same for a reward array.
        names: the file's own keys or headers, as in `{"transitions": "tx_mat"}` or
            `{"reward": "value"}`. A list names the columns of a table with no header, with "_" for
            one to skip.
        ignore: keys or columns to skip.
        rewards: a second file, with rewards by state, by state and action, or by outcome.
        costs: whether the numbers are costs. They are negated, and so are all values.
        where: keeps only the rows of a table that have these values, as in `{"idoutcome": 1}`.
        available: "nonzero" if a row of zeros is an unavailable action. Arrays also take a mask.
        terminal: the states that end the episode, as labels or a mask [S]. They stay put and pay 0.
        terminal_rewards: paid in the state in which an episode ends: a vector [S], or a dict from
            labels, which leaves the other states at 0.
        constraint: the column or key that holds the costs of a constraint, as in
            `MDP.with_constraint`. In a table, an action costs the mean over its outcomes.
        limit: on an episode's expected cost. Alone, it replaces that of a file from `save_mdp`.
        continuing: whether there is no reset, as in `MDP.continuing`. It takes no horizon.

    Returns:
        The MDP.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "walk.csv")
        ...     _ = path.write_text("home,walk,shop,1,3\\nhome,ride,shop,1,2\\n")
        ...     columns = ["state", "action", "next_state", "probability", "cost"]
        ...     mdp = rl.load_mdp(path, horizon=5, names=columns, costs=True)
        >>> float(rl.solve(mdp).value)
        -2.0
    """
    path, options = Path(path).expanduser(), LoadOptions(**keywords)
    with naming(path):
        read = READERS[_suffix(path, READERS)]
        check_options(options)
        source = read(path, options)
        if isinstance(source, MDP):
            return source
        return to_mdp(rewards.join(source, options), options)


def save_mdp(path: str | os.PathLike[str], mdp: MDP) -> None:
    """Save an MDP. A file that is already there is replaced only once the new one is complete.

    A .npz file keeps any MDP bit for bit, if it is loaded in the precision in which it was saved.
    A table keeps transitions, mean rewards, availability, terminal states, labels and stages, and
    so all values. A notice lists what else it loses, such as noise. It is refused for a start other
    than its first state, a constraint, a continuing MDP, or a large one with terminal rewards or
    rewards for impossible outcomes. A label that a spreadsheet would run as a formula gets a
    leading `'`, which loading removes.

    Args:
        path: a .npz, .csv or .tsv file. Its folder is created if need be.
        mdp: one MDP, not a stack.
    """
    check_single(mdp, "save_mdp")
    path = Path(path).expanduser()
    suffix = _suffix(path, (*SEPARATORS, ".npz"))
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        if suffix == ".npz":
            archive.write(draft, mdp)
        elif lost := csv_writing.write(draft, mdp, SEPARATORS[suffix]):
            warnings.warn(
                f"{path}: a table does not hold {'; '.join(lost)}. A .npz file keeps everything.",
                stacklevel=2,
            )
        draft.replace(path)


def check_options(options: LoadOptions) -> None:
    """What is wrong whatever the file holds."""
    if not isinstance(options.rewards, str | os.PathLike | None):
        kind = type(options.rewards).__name__
        raise ValueError(f"rewards must be the path of a file, not {kind}.")
    if second := options.second_file:
        with naming(second):
            _suffix(second, READERS)
    if not isinstance(where := options.where, Mapping | None):
        raise ValueError(f"where must map a column to the value to keep, not be {where!r}.")
    for name in "costs", "continuing":
        if getattr(options, name) is not None:
            checks.flag(name, getattr(options, name))
    if options.continuing and options.horizon is not None:
        raise ValueError(NO_HORIZON)
    if not isinstance(constraint := options.constraint, str | None):
        raise ValueError(f"constraint must be the name of a column or key, not {constraint!r}.")
    if constraint is not None and options.limit is None:
        raise ValueError("A constraint needs the limit on an episode's cost: limit (--limit).")


def _suffix(path: Path, known: Collection[str]) -> str:
    if path.suffix.lower() not in known:
        raise ValueError(
            f"The file's name must end in one of {', '.join(known)}. A .csv or .tsv file lists "
            "state, action, next_state, probability and reward, one row for each outcome."
        )
    return path.suffix.lower()
