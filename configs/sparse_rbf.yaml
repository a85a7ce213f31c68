model: ../examples/sparse_rbf.py:radial_basis
data:
  file: [../examples/data/freesolv_fingerprints.npz, ../examples/data/freesolv.csv]
  plate: molecules
  columns: {fingerprints: freesolv_fingerprints, energy: expt}
  values: {n_centres: 16}
fit: {max_steps: 1000} # 16,384 centre coordinates would take far longer to converge
seed: 0
output: ../runs/sparse_rbf
