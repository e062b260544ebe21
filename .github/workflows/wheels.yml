# Builds what a release needs, and uploads it as artifacts. It publishes nothing.
name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [setup.py, pyproject.toml, MANIFEST.in, .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - run: pipx run twine check --strict dist/*
      - name: Check that the tag names this version
        if: github.ref_type == 'tag'
        run: ls "dist/lswm_kernels-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  # From the sdist, so that a file which it lacks fails here. The options are in pyproject.toml.
  wheel:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        include:
          - {arch: x86_64, runner: ubuntu-24.04}
          - {arch: aarch64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: sdist
          path: dist
      - run: pipx run 'cibuildwheel==4.4.*' --archs ${{ matrix.arch }} dist/*.tar.gz
      - run: pipx run twine check --strict wheelhouse/*
      - uses: actions/upload-artifact@v6
        with:
          name: wheel-${{ matrix.arch }}
          path: wheelhouse/*.whl
