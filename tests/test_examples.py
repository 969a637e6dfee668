"""The examples and the README's code run as they stand."""

import re

import jax
import pytest

import jaxopt_rl as rl
from benchmarks.studies.published import EXPERIMENTS
from jaxopt_rl.cli.experiments import read
from tests.support import ROOT, finish, python

SCRIPTS = sorted(x for x in (ROOT / "examples").glob("*.py") if x.name != "published_agents.py")


def code_in(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))


@pytest.mark.slow
@pytest.mark.parametrize("path", SCRIPTS, ids=lambda path: path.name)
def test_example(path, tmp_path):
    printed = finish(python(path, cwd=tmp_path))
    assert re.search(r"\d\.\d", printed)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        "agents",
        "linear",
        "settings",
        "sweeps",
        "theory",
        "your-agent",
        "your-divergence",
        "your-mdp",
    ],
)
def test_the_manuals_code(page, tmp_path, monkeypatch, capsys):
    """It runs, and prints each number that ends a comment on a `print`."""
    monkeypatch.chdir(tmp_path)
    code = code_in(ROOT / "docs" / f"{page}.md")
    names = {"__name__": __name__}
    exec(code, names)
    printed = capsys.readouterr().out
    for number in re.findall(r"print\(.*# .*?(\d\.\d{1,4})", code):
        assert number in printed
    if "RMax" in names:
        for agent in names["agent"], names["RMax"]():
            result = rl.run(jax.random.key(0), agent, rl.envs.river_swim(), num_episodes=5)
            assert 0 < result.regret[-1] < 5 * 3.4


def test_links_in_the_manual_lead_somewhere():
    for page in ROOT / "README.md", *(ROOT / "docs").glob("*.md"):
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), f"{page.name}: {name}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
            assert anchor in anchors, f"{page.name}: {name}#{anchor}"
