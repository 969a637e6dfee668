"""Finite Markov decision processes, episodic or continuing: their tables, checks and rollouts."""
