"""A sweep is a pipeline, which `api` spells out:

request -> cells -> fingerprints -> placement -> resuming -> execution -> curves
"""
