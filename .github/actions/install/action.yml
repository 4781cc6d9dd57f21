name: Install the harness
description: Puts `harness` on PATH, for jobs that list or merge and start no rank.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v7
      with:
        python-version: "3.11"
    - shell: bash
      env:
        INPUT_TORCH_INDEX: https://download.pytorch.org/whl/cpu
      run: python "$GITHUB_ACTION_PATH/../../scripts/install.py"
