"""`fit`'s recipe for Gaussian guides: a Laplace start, and training in whitened coordinates."""
