# Builds every wheel and the sdist, and tries each in a new environment. A tag such as v0.1.0 also
# puts them in a draft release. The runners have no GPU, so run the GPU tests before publishing it.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        # Python 3.12's wheels use the stable ABI, and serve every later version.
        python: ["3.11", "3.12"]
        what: [front, cuda12, cuda13]
        include:
          - { runner: ubuntu-24.04, python: "3.12", what: sdist }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: scripts/wheel ${{ matrix.what }}
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.what }}-${{ matrix.runner }}-${{ matrix.python }}
          path: dist/
          if-no-files-found: error

  try-wheels:
    needs: build
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.12", "3.13"]
        cuda: [cuda12, cuda13]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v5
        with:
          pattern: "*-${{ matrix.runner }}-${{ matrix.python == '3.11' && '3.11' || '3.12' }}"
          merge-multiple: true
          path: dist
      - run: scripts/try_install.py --cuda "$(echo dist/jax_ep-*.whl)[$CUDA]" dist/jax_ep_"$CUDA"-*.whl
        env:
          CUDA: ${{ matrix.cuda }}

  try-sdist:
    needs: build
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v5
        with:
          pattern: sdist-*
          merge-multiple: true
          path: dist
      - run: scripts/try_install.py dist/*.tar.gz

  draft:
    if: github.ref_type == 'tag'
    needs: [try-wheels, try-sdist]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
          path: dist
      - name: Check that the tag names the packages' version
        run: ls "dist/jax_ep-${GITHUB_REF_NAME#v}.tar.gz"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
