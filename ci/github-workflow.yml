# A template: copy it to .github/workflows/. The `gpu` job needs a self-hosted runner with several GPUs.
name: harness

on:
  pull_request:
  push:
    branches: [main]
  workflow_dispatch:
    inputs:
      old:
        description: The torch version in use
        required: true
      new:
        description: The candidate
        required: true

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  gpu:
    # Not for pull requests: a stranger's code must not run on your own machine.
    if: github.event_name == 'push'
    runs-on: [self-hosted, linux]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - run: ci/cases.sh -n 4 --harness-backend=nccl --harness-strict --harness-json=out/result.json --harness-html=out/report.html
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: results
          path: out/

  gate:
    if: github.event_name == 'workflow_dispatch'
    runs-on: [self-hosted, linux]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: ci/gate.sh "$OLD" "$NEW" --harness-backend=nccl
        env:
          OLD: ${{ inputs.old }}
          NEW: ${{ inputs.new }}
      - if: always()
        run: cat gate/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: gate
          path: |
            gate/*.json
            gate/*.html
            gate/*.log
