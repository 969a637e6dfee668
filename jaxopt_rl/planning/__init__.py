"""Dynamic programming: the planners that take a backup, and exact values in a known MDP."""
