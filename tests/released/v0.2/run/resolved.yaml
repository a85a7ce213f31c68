model:
  name: ../program_0_2.py:trend
data:
  file:
  - ../rows.csv
  values: {}
  function: null
  columns:
    day:
      from: null
      type: date
      levels: null
      count: null
      labels: null
      unit: null
      origin: null
      format: null
    shop:
      from: null
      type: category
      levels: null
      count: shops
      labels: null
      unit: null
      origin: null
      format: null
  plate: rows
  row_labels: null
  missing: error
  missing_values: []
  separator: null
  decimal: null
  encoding: null
  header_line: null
  skip_lines: []
  sheet: null
  limits:
    rows: 50000000
    columns: 100000
    megabytes: null
guide: null
elbo: null
optimizer: null
fit:
  steps: null
  max_steps: null
  batch_size: null
  particles: null
  refine: true
  checkpoint_every: null
device: auto
dtype: float32
seed: 0
draws: 80
output: ../run
sweep: {}
record:
  format: 1
  versions:
    python: 3.11.7
    pyro-devguide: 0.2.0
    torch: 2.13.0+cpu
    pyro-ppl: 1.9.2
    numpy: 2.4.6
    pandas: 3.1.2
  device: cpu
  data_sha256: eeaa36ac1b343f44260b01dec9101b2d6205491197654024e4b65ed1483ead61
  dropped_rows: 0
  data_files:
    ../rows.csv: 3c02bc76ba07461aedbfe61c862aee086d8fc7490adb423c41495c1d71bc1b89
  model_files:
    ../program_0_2.py: e810a0373edbe72f15ea9194dd3c0fa3285f833cd8167f0a9c312cfac4b794de
