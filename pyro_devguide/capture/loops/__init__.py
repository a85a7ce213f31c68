"""Turns a flat graph into loops.

`lowering` writes each operator as `statements`: typed `expressions` at every point of a box, whose
dimensions `arrangement` has ordered. `hoisting` sets aside what depends on data alone, `fusion`
groups statements into kernels, and `schedule` decides how each kernel's loops run.
"""
