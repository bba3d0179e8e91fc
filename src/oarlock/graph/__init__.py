"""This package holds the IR, and captures a training step into it.

Start with `program`, which defines the IR. `capture` records a model into it, and `guards` tell
whether a capture still holds. `rewriter` writes one program from another, `analysis` reads one, and
`codegen` turns one into a Python function, which calls ATen's operators and our `kernels`.
"""
