"""Ways to run a flat graph: replayed, as native code, through Inductor or as a CUDA graph."""
