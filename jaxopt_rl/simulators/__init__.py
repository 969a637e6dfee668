"""Environments with no table of states: what they are, and ways to and from them."""
