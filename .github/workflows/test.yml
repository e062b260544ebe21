name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      # .ci/run installs these only as root. Without them, the tests of other platforms skip.
      - name: Install the cross-compilers and qemu
        run: |
          sudo apt-get update
          sudo apt-get install -y --no-install-recommends \
            g++-aarch64-linux-gnu g++-mingw-w64-x86-64-posix qemu-user
      - run: bash .ci/run
        env:
          PIP_NO_CACHE_DIR: "1"  # a copy of torch's GPU libraries would fill the runner's disk
