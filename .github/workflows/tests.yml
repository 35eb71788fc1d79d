name: Tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  everything:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: make test slow

  core:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
        python: ["3.14", "3.15"]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install ".[core-test]"
      - run: python -W error examples/smoothing.py
      - run: python -m pytest -q -n 2 "@tests/core.txt"

  without-numba:
    strategy:
      fail-fast: false
      matrix:
        os: [macos-15-intel, windows-11-arm]
    runs-on: ${{ matrix.os }}
    env:
      THALWEG_BACKEND: numpy
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: python -m pip install ".[core-test]"
      - run: python -m pytest -q -n 2 -m "not native" "@tests/core.txt"

  musl:
    runs-on: ubuntu-24.04
    container: python:3.15-alpine
    env:
      THALWEG_BACKEND: numpy
    steps:
      - uses: actions/checkout@v5
      - run: python -m pip install ".[core-test]"
      - run: python -m pytest -q -n 2 -m "not native" "@tests/core.txt"
