name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - run: pipx run 'cibuildwheel==3.*' --output-dir dist
        env:
          # The libraries do not link to Python, so one wheel serves every version.
          CIBW_BUILD: cp310-manylinux_x86_64
          CIBW_MANYLINUX_X86_64_IMAGE: manylinux_2_28
          CIBW_REPAIR_WHEEL_COMMAND: .ci/repair-wheel {wheel} {dest_dir}
          CIBW_TEST_COMMAND: tirx-sync doctor && python {project}/examples/demo.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl
          if-no-files-found: error

  release:
    if: github.ref_type == 'tag'
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: wheel
      - name: Attach the wheel to a draft release, if the tag names its version
        run: gh release create "$GITHUB_REF_NAME" tirx_sync-"${GITHUB_REF_NAME#v}"-*.whl --draft --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
