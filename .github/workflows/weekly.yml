# What .ci/run leaves out or may skip: the TPU compiler's tests, the long tests and the sweeps. None needs a TPU.
name: weekly

on:
  schedule:
    - cron: "23 3 * * 6"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: weekly-${{ github.ref }}

env:
  JAX_PLATFORMS: cpu
  TPU_SKIP_MDS_QUERY: "1" # libtpu would ask a metadata server what it runs on
  DO_NOT_TRACK: "1"
  VLLM_NO_USAGE_STATS: "1"
  RAY_USAGE_STATS_ENABLED: "0"
  HF_HUB_DISABLE_TELEMETRY: "1"

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ matrix.minutes }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - name: TPU compiler
            minutes: 180
            run: |
              pytest -n 2 -m tpu_compiler --junitxml "$RUNNER_TEMP/tests.xml"
              if grep -q '<skipped type="pytest.skip"\|<skipped message=' "$RUNNER_TEMP/tests.xml"; then
                echo "::error::Some tests were skipped, so their programs did not go through the TPU compiler."
                exit 1
              fi
          - name: long tests
            minutes: 300
            run: |
              uv pip install --python .venv --target .venv/old-jaxlib --no-deps jaxlib==0.8.1
              pytest -n 2 -m "long and not tpu_compiler" --old-jaxlib=.venv/old-jaxlib
          - name: zoo through load
            minutes: 240
            run: |
              python sweeps/make_zoo.py "$RUNNER_TEMP/zoo"
              python sweeps/zoo.py "$RUNNER_TEMP/zoo" --tensor-parallel 2
          - name: zoo through vLLM
            minutes: 300
            run: |
              python sweeps/make_zoo.py "$RUNNER_TEMP/zoo"
              python sweeps/vllm_zoo.py "$RUNNER_TEMP/zoo"
          - name: image zoo
            minutes: 180
            run: |
              python sweeps/make_image_zoo.py "$RUNNER_TEMP/images"
              python sweeps/image_zoo.py "$RUNNER_TEMP/images" --tensor-parallel 2
              python sweeps/image_zoo.py "$RUNNER_TEMP/images" --vllm
          - name: full-size configs
            minutes: 90
            run: python sweeps/published.py tests/configs
          - name: operators
            minutes: 120
            run: python sweeps/operators.py
          - name: in-place operators
            minutes: 60
            run: python sweeps/operators.py --in-place
          - name: installs
            minutes: 90
            run: python sweeps/installs.py
    steps:
      # A runner promises 14 GB. The environment takes 11, and the installs sweep makes a second.
      - name: Free disk space
        run: |
          sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift /usr/lib/jvm \
            /opt/hostedtoolcache/CodeQL
          df -h .

      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # the installs sweep installs from this repository's git URL

      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version

      - name: Install with the tpu extra
        run: |
          python -m pip install --quiet uv
          python -m uv venv
          python -m uv pip install --python .venv -e ".[tpu]" --group dev
          .venv/bin/python -c "import libtpu"
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"

      - name: Run
        shell: bash
        run: ${{ matrix.run }}
