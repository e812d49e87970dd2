# Set the repository variable HALFPROOF_CPU_RUNNER to the label of a runner with native BF16, and
# HALFPROOF_CUDA_RUNNER to one with a GPU to switch on that job. See docs/nightly.md.
name: nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Accept what the baseline flags, if the run otherwise passes
        type: boolean

permissions:
  contents: read

concurrency: nightly

jobs:
  cpu:
    uses: ./.github/workflows/gate.yml
    with:
      device: cpu
      runner: ${{ vars.HALFPROOF_CPU_RUNNER || 'ubuntu-latest' }}
      accept: ${{ inputs.accept == true }}

  cuda:
    if: vars.HALFPROOF_CUDA_RUNNER != ''
    uses: ./.github/workflows/gate.yml
    with:
      device: cuda
      runner: ${{ vars.HALFPROOF_CUDA_RUNNER }}
      accept: ${{ inputs.accept == true }}

  ipex:
    runs-on: ${{ vars.HALFPROOF_CPU_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make test-ipex
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report-ipex
          path: halfproof-report
