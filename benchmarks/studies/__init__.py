"""Experiments on the claims of the talk. README.md, beside them, reports what they show."""
