# A GitHub Actions workflow for self-hosted runners with a GPU. Copy it to .github/workflows/ in a fork of gemmforge,
# and keep the rows of `chip` that you have. It does not run for pull requests, which would run strangers' code there.
name: conformance
on:
  workflow_dispatch:
  schedule:
    - cron: "17 3 * * *"
permissions:
  contents: read

jobs:
  conform:
    strategy:
      fail-fast: false
      matrix:
        chip:
          - {label: amd, device: "hip:0", extra: hip}
          - {label: intel, device: "opencl:0", extra: opencl}
          - {label: nvidia, device: "cuda:0", extra: cuda}
        shard: [1, 2]
    runs-on: [self-hosted, linux, "${{ matrix.chip.label }}"]
    timeout-minutes: 120
    env:
      DEVICE: ${{ matrix.chip.device }}
      EXTRA: ${{ matrix.chip.extra }}
      SHARD: ${{ matrix.shard }}/2
      SEED: ${{ github.run_number }}
      GAPS: source/examples/ci/gaps.txt
    steps:
      - uses: actions/checkout@v4
        with: {path: source}
      - name: Install the wheel
        run: |
          rm -rf wheel reports
          python3 -m venv --clear venv
          venv/bin/pip wheel -q --no-deps -w wheel ./source
          venv/bin/pip install -q "$(echo wheel/*.whl)[$EXTRA]"
      - name: Conform
        run: venv/bin/gemmforge conform --device "$DEVICE" --full --shard "$SHARD" --seed "$SEED" --gaps "$GAPS" --junit reports/conformance.xml
      - name: Diagnose
        if: failure()
        run: venv/bin/gemmforge doctor --device "$DEVICE" -o reports/doctor.json
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: conformance-${{ matrix.chip.label }}-${{ matrix.shard }}
          path: reports/
