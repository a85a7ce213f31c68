site_name: pyro_devguide
site_dir: build/docs
strict: true
theme: readthedocs

nav:
  - index.md
  - tutorial.md
  - migrating.md
  - libraries.md
  - Analyses: [analyses/survival.md, analyses/mixture.md, analyses/multilevel.md]
  - Inference: [fitting.md, sampling.md, nuts.md, predicting.md, log-density.md, guides.md, elbo.md, placement.md]
  - Speed: [compilation.md, native.md, scaling.md, cdist.md]
  - The runner: [runner.md, data-files.md, sweeps.md]
  - Reference: [api.md, reference/capture.md, reference/fit.md, reference/differences.md, machines.md]
  - Benchmarks:
      - benchmarks.md
      - benchmarks/speed.md
      - benchmarks/gradients.md
      - benchmarks/nuts.md
      - benchmarks/fit.md
      - benchmarks/reliable.md
      - benchmarks/elbo.md
      - benchmarks/hierarchical.md
      - benchmarks/predictive.md
      - benchmarks/parallel.md
      - benchmarks/tables.md
      - benchmarks/cdist.md
  - architecture.md

validation:
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            merge_init_into_class: true
            members_order: source
            filters: ["!^_[^_]", "!^__(?!call__)", "!^forward$"]
