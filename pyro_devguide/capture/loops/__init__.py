"""Runs a flat graph on the CPU as plain C, which builds in a fraction of a second.

`lowering` turns operators into `statements` over arrays, `fusion` groups those into kernels, and
`codegen` writes each kernel as a loop nest. Equal kernels share their code, so the source does not
grow with the length of a recurrence. `backend` lays the kernels and their operands out in a table
that `runtime.c` walks, and calls ATen for what was not lowered.
"""
