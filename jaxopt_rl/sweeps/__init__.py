"""A sweep is a pipeline, which `api` spells out:

request -> cells -> keys -> placement -> resuming -> execution
"""
