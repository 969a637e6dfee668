"""From arrays, pairs or factors to the tables of an MDP."""
