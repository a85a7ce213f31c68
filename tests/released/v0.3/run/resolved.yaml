model:
  name: /tmp/study/program_0_3.py:trend
data:
  file:
  - /tmp/study/rows.csv
  values: {}
  function: null
  columns:
    day:
      from: null
      occurrence: null
      type: date
      levels: null
      count: null
      labels: null
      unit: null
      origin: null
      format: null
    shop:
      from: null
      occurrence: null
      type: category
      levels: null
      count: shops
      labels: null
      unit: null
      origin: null
      format: null
    y:
      from: sales
      occurrence: 2
      type: null
      levels: null
      count: null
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
  comments: null
  merged_cells: true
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
  refine: auto
  chains: 4
  draws: 2000
  target_accept: null
  init: null
  checkpoint_every: null
device: auto
dtype: float32
seed: 0
draws: 80
output: /tmp/study/run
sweep: {}
record:
  format: 1
  versions:
    python: 3.11.7
    pyro-devguide: 0.3.0
    torch: 2.13.0+cpu
    pyro-ppl: 1.9.2
    numpy: 2.4.6
    pandas: 3.1.2
  device: cpu
  data_sha256: eeaa36ac1b343f44260b01dec9101b2d6205491197654024e4b65ed1483ead61
  dropped_rows: 0
  data_files:
    /tmp/study/rows.csv: b844c1e79d5727375bd97a3e8350042b337f709d76eab6b056934dd3702cc4ae
  model_files:
    /tmp/study/program_0_3.py: 6a6607684ac1e4ebade9311037caeed2a3b445154ae391f90539ff1375f74ada
