# The conformance kit on vendors' own machines, each of which has its driver and its build of torch.
# List them in the repository variable VENDOR_RUNNERS, as in [{"backend": "cuda", "runner": "h100"}].
# Pull requests do not start this, since they would run a stranger's code there.
name: Vendors

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  conformance:
    name: ${{ matrix.backend }} on ${{ matrix.runner }}
    if: vars.VENDOR_RUNNERS != ''
    runs-on: [self-hosted, "${{ matrix.runner }}"]
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(vars.VENDOR_RUNNERS) }}
    env:
      MOE_BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v4
      - name: Install beside the machine's torch
        run: python3 -m venv --system-site-packages .venv && .venv/bin/pip install "$PACKAGE"
        env:
          PACKAGE: ${{ matrix.backend == 'cuda' && '.[hopper]' || '.' }}
      - run: .venv/bin/moe-backends doctor
      - run: .venv/bin/moe-backends check --report report.json --junit junit.xml --matrix matrix.md
      - if: ${{ !cancelled() && hashFiles('matrix.md') != '' }}
        run: cat matrix.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ always() }} # after a timeout, the report names the case that hung
        uses: actions/upload-artifact@v4
        with:
          name: conformance-${{ matrix.backend }}-${{ matrix.runner }}
          path: |
            report.json
            junit.xml
            matrix.md
