model: program_0_3.py:trend
data:
  file: rows.csv
  plate: rows
  columns:
    day: {type: date}
    shop: {type: category, count: shops}
    y: {from: sales, occurrence: 2}
fit: {chains: 4, draws: 2000}
draws: 80
output: run
