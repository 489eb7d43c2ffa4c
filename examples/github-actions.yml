# Copy this to .github/workflows/hybridkv.yml. docs/how-to/gate-ci.md explains it.
name: hybridkv

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

env:
  MODEL: ibm-granite/granite-4.0-h-tiny
  # With cuda, a runner that has lost its GPUs is an error, and no toy stands in.
  DEVICE: cuda

jobs:
  check:
    runs-on: [self-hosted, linux, x64]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        check: [verify-transfer, scan-tables, sweep]
    env:
      CHECK: ${{ matrix.check }}
    steps:
      - uses: actions/checkout@v5

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install
        env:
          # A repository variable: the path of a clone of hybridkv, or its git+https address.
          SOURCE: ${{ vars.HYBRIDKV_SOURCE }}
        run: python -m pip install "${SOURCE:?Set the repository variable HYBRIDKV_SOURCE}"

      - name: Check
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: |
          case "$CHECK" in
            verify-transfer) options=("$MODEL" --requests 600 --concurrency 8) ;;
            scan-tables) options=("$MODEL") ;;
            # One GPU cannot hold every row. With two or more, drop --allow-skips.
            sweep) options=(--hybrid-ssm --budget 70m --allow-skips) ;;
          esac
          if [ -f "known/$CHECK.json" ]; then
            options+=(--against "known/$CHECK.json")
          fi
          hybridkv "$CHECK" "${options[@]}" --device "$DEVICE" --out hybridkv-report

      - name: Show the summary
        if: always() && hashFiles('hybridkv-report/summary.md') != ''
        run: cat hybridkv-report/summary.md >> "$GITHUB_STEP_SUMMARY"

      - name: Keep the report and the logs
        if: always()
        uses: actions/upload-artifact@v4
        with:
          name: hybridkv-${{ matrix.check }}
          path: hybridkv-report
