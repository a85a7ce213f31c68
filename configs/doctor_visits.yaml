model: {name: ../examples/doctor_visits.py:Visits, features: 9, hidden: 16}
data:
  file: ../examples/data/randhie.csv.gz
  plate: people
  columns:
    x: [lncoins, idp, lpi, fmde, physlm, disea, hlthg, hlthf, hlthp]
    visits: mdvis
fit:
  batch_size: 256
  max_steps: 5000 # the network keeps improving slowly; raise this and pass --resume to go on
seed: 0
output: ../runs/doctor_visits
