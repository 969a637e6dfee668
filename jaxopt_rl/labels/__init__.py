"""Naming agents and environments by their options, for `rl.grid` and the command line."""
