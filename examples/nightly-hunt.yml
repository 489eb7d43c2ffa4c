# Copy this to .github/workflows/hybridkv-hunt.yml. docs/hunt.md explains it. It needs no GPU.
name: hybridkv hunt

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

env:
  # A repository variable: the path of a clone of hybridkv, or its git+https address.
  SOURCE: ${{ vars.HYBRIDKV_SOURCE }}

jobs:
  hunt:
    runs-on: ubuntu-latest
    timeout-minutes: 80
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v5

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install
        run: python -m pip install "${SOURCE:?Set the repository variable HYBRIDKV_SOURCE}"

      - name: Hunt
        # The merge gives the verdict.
        continue-on-error: true
        env:
          SHARD: ${{ matrix.shard }}
          SEED: ${{ github.run_number }}
        run: |
          hybridkv hunt --budget 1h --seed "$SEED" --shard "$SHARD/4" --device cpu --out shard \
            --allow nixl-window-edge --allow nixl-state-type --allow nixl-edited-history \
            --allow padded-one-token-prompt

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: shard-${{ matrix.shard }}
          path: shard

  merge:
    needs: hunt
    if: always()
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Install
        run: python -m pip install "${SOURCE:?Set the repository variable HYBRIDKV_SOURCE}"

      - uses: actions/download-artifact@v5
        with:
          pattern: shard-*

      - name: Merge
        run: hybridkv hunt --merge shard-* --out merged

      - name: Show the summary
        if: always() && hashFiles('merged/summary.md') != ''
        run: cat merged/summary.md >> "$GITHUB_STEP_SUMMARY"

      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: cases
          path: merged
