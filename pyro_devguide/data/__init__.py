"""Where the rows of each step come from: all the data, minibatches or a ``DataLoader``."""
