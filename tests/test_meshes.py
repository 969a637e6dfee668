"""Our functions inside a caller's sharded program, on four CPU devices."""

import pytest

from tests.support import finish, python

PROGRAM = """
import sys
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P
import jaxopt_rl as rl

jax.config.update("jax_num_cpu_devices", 4)
mesh = jax.make_mesh((2, 2), ("runs", "other"))
keys, numbers = jax.vmap(jax.random.key)(jnp.arange(8)), jnp.linspace(0.2, 0.6, 8)
mdp, agent = rl.envs.river_swim(3, 4), rl.agents.ucbvi(scale=0.1)

def run(key, agent=agent, mdp=mdp):
    return rl.run(key, agent, mdp, num_episodes=12, records=2).regret

def learner(key):
    loop = rl.learner(agent, mdp, budget=9)
    return jax.lax.scan(lambda *x: loop.step(key, *x), loop.init(key), jnp.arange(9))[1].regret

def solve(on):
    return rl.solve(rl.envs.river_swim(3, 4, on=on)).value

def worst_case(radius):
    return rl.worst_case(mdp, rl.confidence.L1(), radius).value

CASES = {
    "run": (run, keys),
    "learner": (learner, keys),
    "solve": (solve, numbers),
    "worst_case": (worst_case, numbers),
    "epochs": (lambda key: run(key, rl.agents.ucbvi(scale=0.1, replan=2)), keys),
    "grad_solve": (jax.grad(solve), numbers),
    "grad_worst_case": (
        jax.grad(lambda x: rl.worst_case(mdp, rl.confidence.ReverseKL(), x).value), numbers
    ),
    "grad_run": (
        jax.grad(lambda x: run(jax.random.key(0), mdp=rl.envs.river_swim(3, 4, on=x))[-1]), numbers
    ),
}
for name in sys.argv[1:]:
    if name == "grid":  # one `vmap` for each axis of the mesh
        grid = jax.jit(jax.vmap(jax.vmap(lambda x, y: solve(x * y), (None, 0)), (0, None)))
        axes = zip((numbers, numbers[:6] + 0.3), mesh.axis_names)
        found = grid(*(jax.device_put(x, NamedSharding(mesh, P(axis))) for x, axis in axes))
        np.testing.assert_allclose(found, grid(numbers, numbers[:6] + 0.3), 1e-5)
        assert found.sharding.spec == P("runs", "other")
        print(name)
        continue
    function, inputs = CASES[name]
    many, rows = jax.vmap(function), P("runs")
    expected, split = jax.jit(many)(inputs), jax.device_put(inputs, NamedSharding(mesh, rows))
    assert len(np.unique(expected, axis=0)) > 1, name
    for program in many, jax.shard_map(many, mesh=mesh, in_specs=rows, out_specs=rows):
        compiled = jax.jit(program).lower(split).compile()
        found = compiled(split)
        np.testing.assert_allclose(found, expected, 1e-4, 1e-6, err_msg=name)
        assert found.sharding.spec[0] == "runs", name
        assert "grad" in name or "all-gather" not in compiled.as_text(), name
    print(name)
"""


@pytest.mark.parametrize(
    "names",
    [
        "grid solve worst_case",
        pytest.param("run learner epochs", marks=pytest.mark.slow),
        pytest.param("grad_solve grad_worst_case grad_run", marks=pytest.mark.slow),
    ],
)
def test_sharded_runs_are_the_plain_ones_and_stay_on_their_devices(names):
    assert finish(python("-c", PROGRAM, *names.split())).split() == names.split()
