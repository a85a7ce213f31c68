model: ../examples/nile.py:local_level
data: ../examples/data/nile.csv
seed: 0
output: ../runs/nile
