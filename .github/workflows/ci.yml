name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"

permissions:
  contents: read

env:
  OMP_NUM_THREADS: "1"

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: setup.cfg
      - run: .ci/run
      - run: make docs

  elsewhere:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - {name: macOS, os: macos-latest, python: "3.12", extras: test}
          - {name: Windows, os: windows-latest, python: "3.12", extras: "test,compiler"}
          - {name: Python 3.13, os: ubuntu-latest, python: "3.13", extras: test}
          - name: Lowest versions
            os: ubuntu-latest
            python: "3.11"
            extras: test
            options: --constraint .ci/lowest.txt
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: >-
          pip install --extra-index-url https://download.pytorch.org/whl/cpu
          ${{ matrix.options }} --editable ".[${{ matrix.extras }}]"
      - run: pytest -n 2 --dist worksteal -q

  slow:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: sudo apt-get update && sudo apt-get install -y clang gcc-aarch64-linux-gnu qemu-user
      - run: make test-all
