name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - uses: actions/setup-node@v7
        with:
          node-version: 26
      # .ci/run installs system packages only as root. The runner image includes Chrome.
      - name: Set up the dependencies of the R and browser tests
        run: |
          sudo apt-get update -qq
          sudo apt-get install -y -qq --no-install-recommends r-bioc-consensusclusterplus
          echo "CONCLAVE_CHROMIUM=$(command -v google-chrome)" >> "$GITHUB_ENV"
      - run: .ci/run
