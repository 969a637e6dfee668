"""A constraint and average reward on the command line."""

import json
from pathlib import Path

import pytest

import jaxopt_rl as rl
from jaxopt_rl.cli import experiments, names
from tests.files.test_constraint_and_continuing import LOOP, TRIP


def solved(cli, line, *keys):
    found = json.loads(cli(f"solve {line} --json"))
    return [found[key] for key in ("optimal_value", *keys)]


@pytest.mark.slow
def test_files_and_built_in_mdps_take_the_flags(cli):
    Path("trip.csv").write_text(TRIP)
    Path("loop.csv").write_text(LOOP)
    trip = solved(cli, "trip.csv --horizon 1 --constraint cost --limit 0.5", "cost", "limit")
    assert trip == pytest.approx([0.5, 0.5, 0.5])
    assert solved(cli, "loop.csv --continuing", "diameter") == pytest.approx([2 / 3, 2])
    (queue,) = names.environments(["streaming_queue"], {"limit": 3.0}).values()
    assert queue.limit == 3


def test_labels_and_settings_show_what_is_continuing():
    envs = names.environments(["garnet:num_states=3,seed=[0,1]"], {"continuing": True})
    assert list(envs) == [f"garnet:num_states=3,seed={x},continuing=true" for x in (0, 1)]
    assert all(mdp.is_continuing and "horizon" not in x.settings for x, mdp in envs.items())
    envs = names.environments(["garnet:num_states=3,continuing=[true,false]"], {"horizon": 7})
    found = [(x.settings["continuing"], mdp.is_continuing, mdp.horizon) for x, mdp in envs.items()]
    assert found == [("true", True, 1), ("false", False, 7)]


@pytest.mark.slow
def test_a_horizon_that_sets_a_size_is_kept():
    (lock,) = names.environments(["combination_lock:horizon=3"], {"continuing": True}).values()
    assert lock.is_continuing and lock.num_states == rl.envs.combination_lock(3).num_states


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("river_swim", {"continuing": True, "horizon": 5}),
        ("river_swim:horizon=5", {"continuing": True}),
        ("river_swim:continuing=true", {"horizon": 5}),
        ("loop.csv", {"continuing": True, "horizon": 5}),
    ],
)
def test_a_horizon_beside_continuing_is_ignored(cli, text, flags):
    Path("loop.csv").write_text(LOOP)
    (mdp,) = names.environments([text], flags).values()
    assert (mdp.is_continuing, mdp.horizon) == (True, 1)


def test_an_experiment_is_continuing_by_its_key_or_the_flag(cli):
    text = 'seeds = 2\nepisodes = 10\nagents = ["ucrl2"]\nenvs = ["river_swim"]\n'
    Path("e.toml").write_text(text)
    assert "episodes      20\n" in cli("sweep e.toml --dry-run")
    size = cli("sweep e.toml --continuing --dry-run")
    assert "steps         20\n" in size and "episodes" not in size
    Path("e.toml").write_text(text + "continuing = true")
    ((label, mdp),) = experiments.read(Path("e.toml"))["envs"].items()
    assert (label, mdp.is_continuing) == ("river_swim:continuing=true", True)


@pytest.mark.slow
def test_constrained_agents_run_on_the_queue(cli):
    agents = "--agent dope:baseline=1,baseline_cost=0,warm_up=2"
    agents += " --agent opt_cmdp:confidence=ReverseKL"
    cli(f"run streaming_queue:num_states=3,horizon=3 --limit 1 {agents} --episodes 5 --out o")
    violation = rl.load_results("o").violation.isel(env=0, episode=-1)
    assert (violation[0] == 0).all() and (violation[1] >= 0).all()


def test_list_says_what_each_agent_serves(cli):
    agents = cli("list").split("\n  opt_cmdp ")[1]
    assert agents.split("Serves: ")[1].startswith("constraint\n")
    assert "Serves: regret, average reward" in cli("list")
    assert " object at " not in agents
