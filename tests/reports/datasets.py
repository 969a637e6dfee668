"""Small Datasets in the form that a sweep returns."""

import itertools
import json

import numpy as np
import pandas as pd
import xarray as xr

DIMS = ("env", "agent", "seed", "episode")
AWKWARD = ["<b>", "=1+1", "50%_a", "$x", r"$\nope$", "_a&#{}~^", "[ε]--*", 'a,"b"\n\x1b[2J']


def dataset(regret, *, agents=None, envs=None, episodes=None, **settings):
    regret = np.asarray(regret, np.float32)
    num_envs, num_agents, num_seeds, num_records = regret.shape
    coords = {
        "env": envs or [f"env{i}" for i in range(num_envs)],
        "agent": agents or [f"agent{i}" for i in range(num_agents)],
        "seed": np.arange(num_seeds),
        "episode": np.arange(1, num_records + 1) if episodes is None else episodes,
    }
    coords |= {name: (name.split("_")[0], values) for name, values in settings.items()}
    variables = {"regret": (DIMS, regret), "optimal_value": ("env", np.ones(num_envs))}
    agents = {label: {"settings": {"name": label}} for label in coords["agent"]}
    for name in (x for x in settings if x.startswith("agent_")):
        for label, value in zip(agents, np.asarray(settings[name]).tolist(), strict=True):
            if value != "" and not pd.isna(value):
                agents[label]["settings"][name.removeprefix("agent_")] = value
    attrs = {"format_version": 1, "device": "cpu", "settings": json.dumps({"agents": agents})}
    return xr.Dataset(variables, coords, attrs)


def grid(name, **options):
    """The keywords of `dataset` for one agent at each combination of the options."""
    points = [dict(zip(options, x, strict=True)) for x in itertools.product(*options.values())]
    labels = [f"{name}:{','.join(f'{k}={v}' for k, v in point.items())}" for point in points]
    columns = {f"agent_{key}": [point[key] for point in points] for key in options}
    return {"agents": labels, "agent_name": [name] * len(points), **columns}


def finals(values, **options):
    """A Dataset of one record, from values [env, agent, seed]."""
    return dataset(np.asarray(values)[..., None], **options)


def noisy(*shape, **options):
    return dataset(np.random.default_rng(0).random(shape).cumsum(-1), **options)


def with_diagnostics(data):
    """The bound is 3 regret - 1, except for the last agent, which has none."""
    ones = xr.ones_like(data.regret).where(data.agent != data.agent.values[-1])
    return data.assign(widths=3 * data.regret * ones, martingale=-ones, optimism=ones, covered=ones)


def cut_short(data, played):
    """The runs as they stood after `played` episodes, which broadcasts to [env, agent, seed]."""
    played = np.broadcast_to(np.asarray(played, np.int32), data.regret.shape[:3])
    data = data.assign_coords(episodes_played=(DIMS[:3], played))
    last = data.episode.values[-1]
    for name, values in data.drop_vars("optimal_value").items():
        episode = data.episode if "episode" in values.dims else last
        data[name] = values.where(data.episodes_played >= episode)
    return data


def with_finals(data):
    """`gain` is minus the last regret, and `visits` an array of 1 and 2 times it."""
    last = data.regret.isel(episode=-1, drop=True)
    visits = last * xr.DataArray([1, 2], dims="visits_0")
    data = data.assign(gain=(-last).assign_attrs(final=1), visits=visits.assign_attrs(final=1))
    return data.assign_attrs(num_episodes=int(data.episode[-1]))


def with_array(data, name="values"):
    """Entry i is (i + 1) regret. The first environment has two entries, and the others three."""
    values = data.regret * xr.DataArray([1, 2, 3], dims=f"{name}_0")
    values[0, ..., 2] = np.nan
    return data.assign({name: values})
