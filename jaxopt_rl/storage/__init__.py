"""The results folder. It imports no JAX. docs/formats.md describes the bytes."""
