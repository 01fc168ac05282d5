name: CPU

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    name: ${{ matrix.torch }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", torch: "torch==2.11.*" } # the oldest that are supported
          - { python: "3.13", torch: torch } # the newest release
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Lint and test
        run: .ci/run
        env:
          TORCH: ${{ matrix.torch }}
          PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
