"""The sweeps and models that releases stored beside this file.

Never store them again: later releases must open these very bytes. `numbers.npz` holds what the
release that wrote a folder read from it: each variable of its results under "FOLDER VARIABLE", and
each checkpoint's regret under "FOLDER checkpoint ENV AGENT SEED".

| From 0.1.0, in format 1 | Holds |
|---|---|
| `paused` | `paused(20)`: results, and a checkpoint from which to go on to the budget |
| `finished` | `mixed()`, whole |
| `interrupted` | `mixed()` after Ctrl-C: some tiles at episode 17, others not begun, no results |
| `shards` | shards 0 and 2 of 3 of `sharded()` |
| `shards_1` | all 3 shards of `sharded()` |
| `every_agent` | `every_agent(6)`, with a checkpoint |

| From 0.2.0, in format 2 | Holds |
|---|---|
| `measured_half` | `measured(20)`: every agent and a user's, with a measure, half way |
| `measured_whole` | `measured(40)` |
| `whole_numbers` | `numbers([1, 2])`, half way to the budget |
| `regrets.npz` | each cell's last regrets in `revised()`, sorted, under "ENV AGENT" |

| From 0.3.0, in format 3 | Holds |
|---|---|
| `finished_3` | `everything()`, whole: an MDP for each seed, diagnostics and all three measures |
| `settings_3` | `settings()`: an episodic, a constrained and a continuing MDP |
| `killed_3` | `growing(1)`, whole; then `growing(3)`, killed with SIGKILL after a checkpoint |
| `outdated_3` | `refreshed(1.0, "short", "long")`, and then `refreshed(0.1, "short")` |
| `replaced_3` | `replaced(0.35, "ucbvi", "ucrl2")`, and then `replaced(0.6, "ucbvi")` |
| `refreshing_3` | `refreshed(1.0, "short")` to episode 20; then 0.1, on both, killed at 30 |
| `between_3` | `plain(25)`, which ends between two records |
| `remeasuring_3` | `plain(40)`; then with `measure=tried` and a refresh, killed before its commit |
| `shards_3` | all 3 shards of `sharded()` |
| `constrained.npz`, `continuing.npz` | `models()`, in version 2 of MDP files |
| `ended.npz` | `models()`, in version 1, with the state `end` that loading added |
"""

import jax.numpy as jnp

import jaxopt_rl as rl


class RMax(rl.Agent):
    known_after: float = 3.0

    def init(self, key, spec):
        return rl.Counts.create(spec)

    def plan(self, key, state, spec, episode):
        def backup(counts, next_values, stage):
            here = counts.at(stage)
            estimate = here.mean_rewards + here.expect(next_values, stage)
            return jnp.where(here.visits >= self.known_after, estimate, spec.horizon - stage)

        return rl.backward_induction(key, spec, backup, state)

    def update(self, key, state, spec, episode, trajectory):
        return state.update(trajectory)


def tried(state, mdp):
    return {"tried": (state.visits > 0).mean()}


def paused(num_episodes, out=None, **options):
    agents = {name: getattr(rl.agents, name)() for name in ("ucrl2", "ucb_q", "psrl", "lsvi_ucb")}
    sizes = {"seeds": 3, "num_episodes": num_episodes, "budget": 40, "records": 4, "tile_size": 4}
    return rl.sweep(agents, {"river": rl.envs.river_swim(3, 4)}, out=out, **sizes | options)


def mixed(out=None, **options):
    agents = {"ucbvi": rl.agents.ucbvi(scale=0.1), "own": RMax()}
    sizes = {"seeds": 6, "num_episodes": 40, "records": 4, "tile_size": 4, "measure": tried}
    envs = {"river": lambda seed: rl.envs.river_swim(7, 9, on=0.5 + seed / 32)}
    return rl.sweep(agents, envs, out=out, diagnostics=True, **sizes | options)


def sharded(out=None, **options):
    agents, envs = rl.grid(rl.agents.ucbvi, scale=[0.1, 1]), {"river": rl.envs.river_swim(3, 4)}
    sizes = {"seeds": 14, "num_episodes": 40, "records": 4, "tile_size": 4}
    return rl.sweep(agents, envs, out=out, **sizes | options)


def every_agent(num_episodes, out=None, **options):
    names = "ucbvi ucrl2b kl_ucrl forward_kl_ucrl chi2_ucrl rlsvi epsilon_greedy"
    agents = {name: getattr(rl.agents, name)() for name in names.split()} | {
        "psrl": rl.agents.psrl(1.0, "normal_gamma"),
        "eleanor": rl.agents.eleanor(starts=2, steps=1),
        "neural_lsvi_ucb": rl.agents.neural_lsvi_ucb(dim=2, width=3, period=4, steps=2, memory=4),
    }
    sizes = {"seeds": 2, "num_episodes": num_episodes, "budget": 12, "records": 2, "tile_size": 2}
    return rl.sweep(agents, {"river": rl.envs.river_swim(3, 4)}, out=out, **sizes | options)


def planned(state, mdp, *, plan):
    return {"planned": plan.q_values[0, 0].max()}


def all_agents():
    names = "ucbvi ucrl2 ucrl2b kl_ucrl forward_kl_ucrl chi2_ucrl psrl opsrl rlsvi ucb_q ucbmq"
    names += " epsilon_greedy lsvi_ucb lsvi_phe"
    return {name: getattr(rl.agents, name)() for name in names.split()} | {
        "normal_gamma": rl.agents.psrl(1.0, "normal_gamma", pooled=False),
        "eleanor": rl.agents.eleanor(starts=2, steps=1),
        "neural_lsvi_ucb": rl.agents.neural_lsvi_ucb(dim=2, width=3, period=4, steps=2, memory=4),
        "own": RMax(),
    }


def measured(num_episodes, out=None, agents=None, **options):
    sizes = {"seeds": 16, "num_episodes": num_episodes, "budget": 40, "records": 4, "tile_size": 16}
    envs = {"river": rl.envs.river_swim(7, 9)}
    return rl.sweep(agents or all_agents(), envs, out=out, **sizes | {"measure": planned} | options)


def numbers(values, out=None, num_episodes=20):
    agents = rl.grid(rl.agents.ucbvi, scale=values) | rl.grid(RMax, known_after=values)
    envs = rl.grid(rl.envs.river_swim, num_states=3, horizon=4, large_reward=values[0])
    sizes = {"seeds": 4, "num_episodes": num_episodes, "budget": 40, "records": 4}
    return rl.sweep(agents, envs, out=out, **sizes)


def revised(names=None):
    """The agents whose draws or rounding 0.3.0 changed, over 2,048 seeds."""
    agents = {
        "psrl": rl.agents.psrl(),
        "psrl_prior": rl.agents.psrl(20.0, "normal_gamma", pooled=False),
        "opsrl": rl.agents.opsrl(samples=3),
        "rlsvi": rl.agents.rlsvi(scale=0.1),
        "ucbmq": rl.agents.ucbmq(scale=0.1),
    }
    for name in "ucbvi", "ucrl2b", "chi2_ucrl", "kl_ucrl", "forward_kl_ucrl":
        agents[name] = getattr(rl.agents, name)(scale=0.1)
    envs = {
        "river": rl.envs.river_swim(4, 8),
        "garnet": rl.envs.garnet(20, 2, 3, 4, reward_noise="bernoulli"),
    }
    chosen = {name: agents[name] for name in names or agents}
    return rl.sweep(chosen, envs, seeds=2048, num_episodes=100, records=1).isel(episode=0)


def paid(outcome, mdp):
    return {"paid": outcome.trajectory.rewards.sum()}


def visits(state, mdp):
    return {"visits": state.visits}


def everything(out=None):
    agents = {"own": RMax(), "bpi": rl.agents.bpi_ucrl()}
    agents |= rl.grid(rl.agents.ucbvi, scale=[0.1, 1])
    envs = {"river": lambda seed: rl.envs.river_swim(4, 6, on=0.5 + seed / 32)}
    functions = {"measure": tried, "tally": paid, "final": visits, "diagnostics": True}
    return rl.sweep(agents, envs, seeds=4, num_episodes=40, records=4, out=out, **functions)


def settings(out=None):
    river = rl.envs.river_swim(4, 6)
    envs = {
        "river": river,
        "limited": river.with_constraint([[0, 1]] * 4, 3),
        "endless": river.continuing(),
    }
    agents = {"ucrl2": rl.agents.ucrl2(scale=0.1), "psrl": rl.agents.psrl()}
    return rl.sweep(agents, envs, seeds=4, num_episodes=40, records=4, out=out)


def growing(count, out=None):
    agents = {"ucbvi": rl.agents.ucbvi(), "own": RMax(), "kl_ucrl": rl.agents.kl_ucrl()}
    sizes = {"seeds": 4, "num_episodes": 200_000, "records": 100}
    chosen = dict(list(agents.items())[:count])
    return rl.sweep(chosen, {"river": rl.envs.river_swim(4, 6)}, out=out, **sizes)


def refreshed(scale, *names, out=None):
    envs = {"short": rl.envs.river_swim(3, 4), "long": rl.envs.river_swim(4, 6)}
    agents = {"mine": rl.agents.ucbvi(scale=scale), "psrl": rl.agents.psrl()}
    sizes = {"seeds": 4, "num_episodes": 40, "records": 4}
    return rl.sweep(agents, {x: envs[x] for x in names}, out=out, refresh=True, **sizes)


def plain(num_episodes, out=None, **options):
    agents, envs = {"ucbvi": rl.agents.ucbvi(scale=0.1)}, {"river": rl.envs.river_swim(4, 6)}
    sizes = {"seeds": 4, "num_episodes": num_episodes, "budget": 40, "records": 4}
    return rl.sweep(agents, envs, out=out, **sizes | options)


def misnamed(state, mdp):
    return {"random_value": state.visits.sum(), "violation": 1.0}


def replaced(on, *names, out=None):
    envs = {"river": rl.envs.river_swim(3, 4, on=on), "ended": models()["ended.npz"]}
    agents = {name: getattr(rl.agents, name)(scale=0.1) for name in names}
    sizes = {"seeds": 4, "num_episodes": 40, "records": 4, "measure": misnamed}
    return rl.sweep(agents, envs, out=out, refresh=True, **sizes)


def models():
    """By the name of the file that `rl.save_mdp` wrote."""
    return {
        "factored.npz": rl.envs.linear_mdp(5, 2, 3, 4, misspecification=0.25),
        "river.csv": rl.envs.river_swim(4, 6),
        "constrained.npz": rl.envs.river_swim(4, 6).with_constraint([[0, 1]] * 4, 3),
        "continuing.npz": rl.envs.river_swim(4, 6).continuing(),
        "ended.npz": rl.MDP.from_arrays([[0, 1], [0, -1]], [[3, 1], [3, 2]], horizon=5, costs=True),
    }
