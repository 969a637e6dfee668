"""Speed on one core under a constraint and for the average reward, beside the usual tools.

    python -m benchmarks.settings --statisticalrl PYTHON

Rates are per CPU-second, without compilation. A ratio is the median over three rounds, in each of
which both sides are timed.
"""

import argparse
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy import sparse
from scipy.optimize import linprog

import jaxopt_rl as rl
from benchmarks.common import machine, sweep_rate, timed, use_cores
from benchmarks.peers import figure, interleaved

EPISODES, STEPS = 10_000, 10**6


def extended_program(agent: Any, counts: rl.Counts, spec: rl.Spec) -> dict[str, Any]:
    """OptCMDP's LP for an L1 ball, over `J = q P` and the mass E that leaves each entry."""
    states, actions, horizon = spec.num_states, spec.num_actions, spec.horizon
    rows, visits = states * actions, np.asarray(counts.visits).ravel()
    center = np.asarray(agent.confidence.center(counts.dense()), float).reshape(rows, states)
    radius = np.where(visits > 0, np.ravel(agent.radius(counts, spec)), 2)
    upper = np.asarray(agent.terms(counts, spec, np.zeros(states, np.float32), 0).upper_rewards)

    def staged(block: Any) -> Any:
        return sparse.kron(sparse.eye(horizon), block)

    total = sparse.kron(sparse.eye(rows), np.ones((1, states)))  # from J to q
    one = sparse.eye(rows * states)
    leaves = sparse.diags(center.ravel()) @ total.T @ total - one
    costs = np.tile(np.ravel(spec.costs) @ total, horizon)[None]
    limits = sparse.block_array(
        [
            [staged(leaves), staged(-one)],
            [staged(sparse.diags(-radius / 2) @ total), staged(total)],
            [costs, None],
        ]
    )
    departures = staged(sparse.kron(sparse.eye(states), np.ones((1, rows))))
    arrivals = sparse.kron(sparse.eye(horizon, k=-1), sparse.hstack([sparse.eye(states)] * rows))
    flows = departures - arrivals
    return {
        "c": -np.pad(np.tile(upper.ravel() @ total, horizon), (0, flows.shape[1])),
        "A_ub": limits.tocsr(),
        "b_ub": np.append(np.zeros(limits.shape[0] - 1), spec.limit),
        "A_eq": sparse.hstack([flows, sparse.csr_array(flows.shape)]).tocsr(),
        "b_eq": np.pad(np.asarray(spec.initial, float), (0, (horizon - 1) * states)),
    }


def program_rate(agent: Any, mdp: rl.MDP) -> Callable[[], float]:
    """HiGHS alone, on counts from five points of a run. Building the program is not charged."""
    key, spec, result, programs = jax.random.key(0), mdp.spec(EPISODES), None, []
    for episodes in range(EPISODES // 10, EPISODES, EPISODES // 5):
        result = rl.run(
            key, agent, mdp, num_episodes=episodes, budget=EPISODES, records=10, resume=result
        )
        programs.append(extended_program(agent, result.state, spec))
        planned = jax.jit(type(agent).plan)(agent, key, result.state, spec, episodes).info.value
        np.testing.assert_allclose(planned, -linprog(**programs[-1]).fun, atol=1e-4)
    return lambda: len(programs) / timed(lambda: [linprog(**x, method="highs") for x in programs])


def peer_rate(python: str) -> float:
    command = [python, Path(__file__).with_name("statisticalrl_worker.py"), str(STEPS)]
    return float(subprocess.check_output(command, text=True).split()[-1])


class BetweenPlans(rl.Epochs):
    """No count ever doubles, so that only the steps are timed. The plan is still compiled in."""

    def init(self, key: Any, spec: rl.Spec) -> Any:
        state = super().init(key, spec)
        return state.replace(rules=jax.tree.map(lambda visits: visits + 2**29, state.rules))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--statisticalrl", required=True, help="a Python that has its packages")
    python = parser.parse_args().statisticalrl
    use_cores(1)
    print(machine())
    agent, queue, ucrl2 = rl.agents.opt_cmdp(), rl.envs.streaming_queue(), rl.agents.ucrl2()
    rivers = {size: rl.envs.river_swim(size).continuing() for size in (6, 100)}
    measures = {
        "opt_cmdp": sweep_rate(agent, queue, 32, EPISODES),
        "HiGHS": program_rate(agent, queue),
        "ucrl2": sweep_rate(ucrl2, rivers[6], 64, STEPS),
        "statisticalrl-learners": lambda: peer_rate(python),
        **{
            f"between plans, {n} states": sweep_rate(BetweenPlans(ucrl2), x, 256, STEPS)
            for n, x in rivers.items()
        },
    }
    rounds, names = interleaved(measures, 3), list(measures)
    print("\n| Ours | Rate | Against | Its rate | Ratio |\n|---|--:|---|--:|--:|")
    for ours, other in zip(names[::2], names[1::2], strict=True):
        figures = (
            ours,
            figure(rounds, ours),
            other,
            figure(rounds, other),
            figure(rounds, ours, other),
        )
        print(f"| {' | '.join(figures)} |")


if __name__ == "__main__":
    main()
