model: ../examples/eight_schools.py:model
data: {file: ../examples/data/eight_schools.csv, plate: schools}
output: ../runs/eight_schools_sweep
sweep:
  guide: [AutoDiagonalNormal, AutoMultivariateNormal]
  seed: [0, 1]
