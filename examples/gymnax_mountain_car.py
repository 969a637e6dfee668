"""From a gymnax environment to a figure. It needs `pip install gymnax`."""

import gymnax

import jaxopt_rl as rl

env, params = gymnax.make("MountainCar-v0")
features = rl.features.rbf(low=[-1.2, -0.07], high=[0.6, 0.07], counts=6)
car = rl.from_gymnax(env, params, features=features, horizon=200, reward_range=(-1, 0))

agents = {"LSVI-UCB": rl.agents.lsvi_ucb(scale=0.0003), "uniform": rl.agents.epsilon_greedy(1)}
data = rl.sweep(agents, {"MountainCar-v0": car}, seeds=16, num_episodes=40, records=40)

# Returns are summed over the episodes so far, and each step pays -1.
data["steps"] = data.returns.shift(episode=1, fill_value=0) - data.returns
data.steps.attrs = {"long_name": "steps to the goal, at most 200"}
rl.plot(data, "steps").savefig("mountain_car.png")

late = data.steps.sel(episode=slice(31, 40)).mean(["env", "seed", "episode"])
for agent, steps in late.to_pandas().items():
    print(f"{agent}: {steps:.1f} steps an episode, over the last 10")
