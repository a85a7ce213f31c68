model: ../examples/penguins.py:regression
data:
  file: ../examples/data/penguins.csv
  plate: penguins
  missing: drop # two birds were not measured
  columns:
    mass: body_mass_g
    sizes: {from: [bill_length_mm, bill_depth_mm, flipper_length_mm], labels: measurements}
    species: {type: category, count: n_species}
seed: 0
output: ../runs/penguins
