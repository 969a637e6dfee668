"""Agents. Each function here checks its options and returns an `rl.Agent`."""

from jaxopt_rl.agents.linear.eleanor import eleanor
from jaxopt_rl.agents.linear.lsvi_phe import lsvi_phe
from jaxopt_rl.agents.linear.lsvi_ucb import lsvi_ucb
from jaxopt_rl.agents.linear.neural_lsvi_ucb import neural_lsvi_ucb
from jaxopt_rl.agents.linear.ucrl_vtr import ucrl_vtr
from jaxopt_rl.agents.tabular.best_policy import bpi_ucrl, offline
from jaxopt_rl.agents.tabular.constrained import dope, opt_cmdp
from jaxopt_rl.agents.tabular.epsilon_greedy import epsilon_greedy
from jaxopt_rl.agents.tabular.greedy_ucbvi import greedy_ucbvi
from jaxopt_rl.agents.tabular.opsrl import opsrl
from jaxopt_rl.agents.tabular.psrl import psrl
from jaxopt_rl.agents.tabular.randql import randql
from jaxopt_rl.agents.tabular.reward_free import rf_express, rf_ucrl
from jaxopt_rl.agents.tabular.rlsvi import rlsvi
from jaxopt_rl.agents.tabular.ucb_q import ucb_q
from jaxopt_rl.agents.tabular.ucbmq import ucbmq
from jaxopt_rl.agents.tabular.ucbvi import ucbvi
from jaxopt_rl.agents.tabular.ucrl import (
    chi2_ucrl,
    forward_kl_ucrl,
    kl_ucrl,
    optimistic,
    ucrl2,
    ucrl2b,
)

__all__ = [
    "bpi_ucrl",
    "chi2_ucrl",
    "dope",
    "eleanor",
    "epsilon_greedy",
    "forward_kl_ucrl",
    "greedy_ucbvi",
    "kl_ucrl",
    "lsvi_phe",
    "lsvi_ucb",
    "neural_lsvi_ucb",
    "offline",
    "opsrl",
    "opt_cmdp",
    "optimistic",
    "psrl",
    "randql",
    "rf_express",
    "rf_ucrl",
    "rlsvi",
    "ucb_q",
    "ucbmq",
    "ucbvi",
    "ucrl2",
    "ucrl2b",
    "ucrl_vtr",
]
