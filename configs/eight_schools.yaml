model: ../examples/eight_schools.py:model
data:
  file: ../examples/data/eight_schools.csv
  plate: schools
  row_labels: school
seed: 0
output: ../runs/eight_schools
