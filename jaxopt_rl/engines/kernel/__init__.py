"""A compiler from one run's jaxpr to one function, with a run in each lane or GPU thread.

    jaxpr -> lowering -> graph -> loops -> memory -> codegen -> cpu | cuda

`lowering` looks each primitive up in `rules`, or in `rewrites`, where it is JAX over simpler ones.
`codegen` writes LLVM IR, with the operations of `scalars` and the functions of `mathematics`.
Every result is a fixed sequence of IEEE operations, so its bits do not depend on the target.
"""
