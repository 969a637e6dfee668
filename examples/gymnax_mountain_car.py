"""From a gymnax environment to a figure. It needs `pip install gymnax`."""

import gymnax

import jaxopt_rl as rl

env, params = gymnax.make("MountainCar-v0")
features = rl.features.rbf(low=[-1.2, -0.07], high=[0.6, 0.07], counts=6)
car = rl.from_gymnax(env, params, features=features, horizon=200, reward_range=(-1, 0))

agents = {"LSVI-UCB": rl.agents.lsvi_ucb(scale=0.0003), "uniform": rl.agents.epsilon_greedy(1)}
data = rl.sweep(agents, {"mountain car": car}, seeds=8, num_episodes=40, records=8)
rl.plot(data, "returns").savefig("mountain_car.png")

late = data.returns.sel(episode=40) - data.returns.sel(episode=30)
for agent, steps in (-late.mean("seed").squeeze() / 10).to_pandas().items():
    print(f"{agent}: {steps:.1f} steps an episode, of at most 200")
