"""Agents that regress on features."""
