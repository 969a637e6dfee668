"""The engine for any JAX program on any backend: XLA, with the runs on the last axis."""
