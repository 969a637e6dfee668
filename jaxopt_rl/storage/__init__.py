"""The results folder: its manifest, checkpoints, results and lock. It computes no run."""
