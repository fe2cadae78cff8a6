name: Tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  test:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.13" }
          - { os: ubuntu-24.04-arm, python: "3.12" }
          - { os: macos-15, python: "3.12" }
          - { os: windows-2025, python: "3.11" }
    steps:
      - name: Keep the line ends of recorded files
        run: git config --global core.autocrlf false
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ runner.os }}-${{ hashFiles('tests/**/checkpoints.py') }}
      - name: Install LLVM's OpenMP runtime, and PyTorch without CUDA
        if: runner.os == 'Linux'
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --no-install-recommends libomp5
          pip install --constraint constraints.txt --no-deps torch \
            --index-url https://download.pytorch.org/whl/cpu
      - run: pip install --constraint constraints.txt --editable ".[dev]"
      - run: braze info
      - run: braze check --device cpu
      - name: Test
        if: ${{ !cancelled() }}
        env:
          PYTHONUTF8: "1" # For the tests' own files. Braze names its encodings.
        run: |
          python -m compileall -q src
          python -m pytest --numprocesses=auto --maxprocesses=3 --dist=worksteal

  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make lint check-wheels
        env:
          PIP_NO_CACHE_DIR: "1"

  lowest:
    name: Lowest versions
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-lowest
        env:
          UV_TORCH_BACKEND: cpu
