"""A compiler from one run's jaxpr to one function, with a run in each lane or GPU thread.

    jaxpr -> lowering -> graph -> loops -> memory -> codegen -> cpu | cuda

Every result is a fixed sequence of IEEE operations, so its bits do not depend on the target.
docs/compiler.md follows a small function through each step.
"""
