"""The examples and the README's code run as they stand."""

import re
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxopt_rl as rl
from benchmarks.studies.published import EXPERIMENTS
from jaxopt_rl.cli.experiments import read
from tests.support import ROOT, finish, keys, python

APART = "published_agents", "gymnax_mountain_car"  # a module; and tests/simulators runs the second
SCRIPTS = sorted(x for x in (ROOT / "examples").glob("*.py") if x.stem not in APART)


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))


def ascending(*numbers):
    return all(np.diff(numbers) > 0)


# What each script claims, as a test of the decimals that it prints.
CLAIMS = {
    "bayesian_regret": lambda low, high, psrl, ucbvi: ascending(0, low, high, 10) and psrl < 300,
    # This lake's V* is 0.6488, by backward induction on Gymnasium's own table.
    "certified_gymnasium": lambda chance, lower, upper: ascending(0.4, lower, 0.6488, upper, 1),
    "hellinger": lambda *regret: np.diff(regret)[-1] < regret[0] / 5,
    # The bridge's V* is 7.694, by backward induction on its rules.
    "offline_log": lambda chance, lower, upper: ascending(4, lower, 7.694, upper, 11),
    "outside_agent": lambda *regret: regret[-1] < regret[0] / 5,
    "own_agent": lambda *table: len(table) == 6 and table[-2] > table[2] and table[-1] == 1,
    "own_confidence_set": lambda own, l1: own < l1 and l1 == pytest.approx(605, rel=0.15),
    # Each row has a scale, a mean and a margin. Uniform play has a regret of 1,226 there.
    "paper_figure": lambda *table: all(
        0 < 5 * margin < mean < 1226 / 10 for _, mean, margin in np.reshape(table, (3, 3))
    ),
    # The regrets of statisticalrl-learners in the same MDP, over as many steps.
    "papers_constants": lambda l1, box, kl: (
        kl < box and (l1, box) == pytest.approx((28_490, 4601), rel=0.1)
    ),
    # Each line has a bonus and its regret.
    "tune_by_gradient": lambda *lines: min(lines[1:-1:2]) < lines[1] / 2 and 0.5 < lines[-1] < 2,
    "upper_and_lower": lambda lower, value, upper: ascending(0, lower, value, upper, 5),
}


@pytest.mark.slow
@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_example(path, tmp_path):
    printed = finish(python(path, cwd=tmp_path))
    decimals = map(float, re.findall(r"(?<![=\d])\d+\.\d+", printed))
    assert CLAIMS[path.stem](*decimals), printed
    assert "nan" not in printed.lower()


@pytest.mark.parametrize(
    ("name", "states", "horizon", "episodes"),
    [("menard", 50, 100, 50_000), ("opsrl", 100, 50, 10_000), ("randql", 100, 50, 30_000)],
)
def test_a_published_experiment_has_its_size_and_the_studys_curves(name, states, horizon, episodes):
    job, experiment = read(ROOT / "examples" / f"{name}.toml"), EXPERIMENTS[name]
    (mdp,) = job["envs"].values()
    assert (mdp.num_states, mdp.horizon) == (states, horizon)
    assert (job["num_episodes"], job["seeds"]) == (episodes, 64)
    drawn = {label for labels in experiment.panels.values() for label in labels}
    assert set(job["agents"]) == set(experiment.charged_as) == drawn


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPERIMENTS)
def test_a_published_experiment_runs_on_the_kernel(name):
    job = read(ROOT / "examples" / f"{name}.toml")
    data = rl.sweep(**job | {"seeds": 2, "num_episodes": 3, "engine": "kernel"})
    final = data.regret.isel(episode=-1)
    assert ((final > 0) & (final < 3.001 * data.optimal_value)).all()


def test_the_readmes_code(tmp_path):
    assert "3.39726" in finish(python("-c", code_in(ROOT / "README.md"), cwd=tmp_path))
    assert (tmp_path / "regret.png").exists()


def mean_regret(agent, mdp, episodes):
    def run(key):
        return rl.run(key, agent, mdp, num_episodes=episodes).regret[-1]

    return jax.vmap(run)(keys(8)).mean()


def the_tutorials_comparison_turns_with_the_scale(names):
    final = names["data"].regret.isel(env=0, episode=-1).mean("seed").to_pandas()
    assert final["ucrl2:scale=0.1"] < final["Curious:scale=0.1"]
    assert final["ucrl2:scale=0.03"] > final["Curious:scale=0.03"]
    mine, ucrl2, _ = rl.summary(names["tuned"]).itertuples()
    assert abs(mine.mean - ucrl2.mean) < mine.mean_margin and Path("tuned.png").exists()


def the_weighted_agent_opens_the_lock(names):
    kind, lock = names["VarianceWeighted"], names["mdp"]
    assert mean_regret(kind(), lock, 300) < mean_regret(kind(scale=0.0), lock, 300) / 5


def lsvi_crosses_the_corridor(names):
    learned, uniform = names["data"].returns.isel(env=0, episode=-1).mean("seed")
    assert learned > 90 and uniform < 10


def the_constrained_plan_violates_less_and_less(names):
    class Safe(rl.Agent):
        plan = names["plan"]

        def init(self, key, spec):
            return rl.Counts.create(spec)

        def update(self, key, state, spec, episode, trajectory):
            return state.update(trajectory)

    result = rl.run(jax.random.key(0), Safe(), names["queue"], num_episodes=200, records=2)
    early, late = np.diff(result.violation, prepend=0)
    assert late < early


def the_new_bonus_learns(names):
    agent = rl.agents.ucbvi(names["bonus"], scale=0.1)
    assert mean_regret(agent, rl.envs.river_swim(), 300) < 300 * 3.397 / 4


# What a page says of its code, beyond the numbers in its comments.
PAGE_CLAIMS = {
    "constraints": the_constrained_plan_violates_less_and_less,
    "linear": the_weighted_agent_opens_the_lock,
    "simulators": lsvi_crosses_the_corridor,
    "tutorial": the_tutorials_comparison_turns_with_the_scale,
    "your-agent": the_new_bonus_learns,
}
PAGES = sorted(x.stem for x in (ROOT / "docs").glob("*.md") if code_in(x))


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if page != "compiler"])
def test_the_manuals_code(page, tmp_path, monkeypatch, capsys):
    """It runs, and prints the numbers that it states. tests/engines runs the compiler's page."""
    monkeypatch.chdir(tmp_path)
    code, names = code_in(ROOT / "docs" / f"{page}.md"), {"__name__": __name__}
    exec(code, names)
    printed = capsys.readouterr().out
    assert all(x in printed for x in re.findall(r"print\(.*# .*?(\d\.\d{1,4})", code)), printed
    if page in PAGE_CLAIMS:
        PAGE_CLAIMS[page](names)


@pytest.mark.slow
def test_the_readmes_linear_example_needs_exploration():
    (name,) = re.findall(r"jaxopt-rl run (\w+) --agent lsvi_ucb", (ROOT / "README.md").read_text())
    agents = rl.grid(rl.agents.lsvi_ucb, scale=[0, 0.01])
    data = rl.sweep(agents, {name: getattr(rl.envs, name)()}, seeds=32, num_episodes=1000)
    greedy, optimistic = data.regret.isel(env=0, episode=-1).mean("seed")
    assert optimistic < greedy / 5


def test_links_in_the_manual_lead_somewhere():
    for page in ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md"):
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert anchor in anchors, f"{page.name}: {name}#{anchor}"
