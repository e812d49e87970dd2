# One device's nightly gate. Between nights, kept/ holds the last passing run and the history.
name: gate

on:
  workflow_call:
    inputs:
      device: { type: string, required: true }
      require: { type: string, required: true }
      runner: { type: string, required: true }
      accept: { type: boolean, default: false }

jobs:
  gate:
    runs-on: ${{ inputs.runner }}
    timeout-minutes: 120
    env:
      DEVICE: ${{ inputs.device }}
      REQUIRE: ${{ inputs.require }}
      RUN: ${{ github.run_id }}-${{ github.run_attempt }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"

      - name: Cache the pretrained models and their data
        uses: actions/cache@v6
        with:
          path: |
            ~/.cache/huggingface
            ~/.cache/halfproof
          key: models-${{ hashFiles('models/pretrained.py', 'datasets/*.toml') }}
      - name: Restore the baseline and the history
        uses: actions/cache/restore@v6
        with:
          path: kept
          key: kept-${{ inputs.device }}-${{ env.RUN }}
          restore-keys: kept-${{ inputs.device }}-

      - name: Run the gate
        env:
          BASELINE: --halfproof-baseline=kept/baseline.json ${{ inputs.accept && '--halfproof-accept' || '' }}
        run: >-
          make nightly ARGS="-m $DEVICE --halfproof-diagnose
          --junitxml=halfproof-report/junit.xml $BASELINE"
      - name: Keep a passing run as the baseline
        run: install -D halfproof-report/results.json kept/baseline.json

      - name: Add the run to the history, and plot the trends
        if: always() && hashFiles('halfproof-report/results.json') != ''
        run: |
          install -D halfproof-report/results.json "kept/history/$RUN.json"
          find kept/history -name '*.json' -mtime +90 -delete
          env -u GITHUB_STEP_SUMMARY .venv/bin/halfproof report kept/history -o halfproof-report/trends
      - uses: actions/cache/save@v6
        if: always() && hashFiles('kept/**') != ''
        with:
          path: kept
          key: kept-${{ inputs.device }}-${{ env.RUN }}
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: report-${{ inputs.device }}
          path: |
            halfproof-report
            out.json
