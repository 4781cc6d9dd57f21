name: Distributed harness
description: Says whether a distributed PyTorch set-up is right, and where it first goes wrong.

inputs:
  scenarios:
    description: Scenario files or folders, one on each line. Give this or `script`.
  script:
    description: A training script to check with no YAML. Give this or `scenarios`.
  script-args:
    description: The script's own arguments. Quotes group words as in a shell, and nothing is expanded.
  base:
    description: A git revision to compare `script` with, in place of checking it, such as a pull request's base.
  job:
    description: Run only this job, as `harness list` names it.
  options:
    description: More options of `harness run`, `check` or `diff`, split like `script-args`.
  out:
    description: The folder for the results.
    default: harness-results
  artifact:
    description: The name of the uploaded results. Each job of a workflow needs its own. Empty uploads nothing.
    default: harness-results
  python-version:
    description: A Python to set up first. By default the `python` on PATH is used, with the packages that it has.
  torch:
    description: A version of torch to install. By default the installed one stays, or else the tested one is installed.
  torch-index:
    description: The package index that torch comes from. Empty means pip's own, which has the CUDA build.
    default: https://download.pytorch.org/whl/cpu

outputs:
  exit-code:
    description: 0 passed, 1 a check failed, 2 wrong input, 3 not verified, 4 the harness failed.
    value: ${{ steps.run.outputs.exit-code }}

# Inputs reach the shell through the environment only, so none can be read as code.
runs:
  using: composite
  steps:
    - if: inputs.python-version != ''
      uses: actions/setup-python@v7
      with:
        python-version: ${{ inputs.python-version }}

    - id: install
      name: Install the harness
      shell: bash
      env:
        INPUT_TORCH: ${{ inputs.torch }}
        INPUT_TORCH_INDEX: ${{ inputs.torch-index }}
      run: '"$(command -v python || command -v python3)" "$GITHUB_ACTION_PATH/.github/scripts/install.py"'

    - id: run
      name: Run the harness
      shell: bash
      env:
        HARNESS_PYTHON: ${{ steps.install.outputs.python }}
        INPUT_SCENARIOS: ${{ inputs.scenarios }}
        INPUT_SCRIPT: ${{ inputs.script }}
        INPUT_SCRIPT_ARGS: ${{ inputs.script-args }}
        INPUT_BASE: ${{ inputs.base }}
        INPUT_JOB: ${{ inputs.job }}
        INPUT_OPTIONS: ${{ inputs.options }}
        INPUT_OUT: ${{ inputs.out }}
      # With exec, a cancellation's signal reaches the harness, which then writes the verdicts so far.
      run: exec "$HARNESS_PYTHON" "$GITHUB_ACTION_PATH/.github/scripts/run.py"

    - name: Upload the results
      if: always() && inputs.artifact != '' && steps.run.outputs.results != ''
      uses: actions/upload-artifact@v7
      with:
        name: ${{ inputs.artifact }}
        path: ${{ steps.run.outputs.results }}
        # A second attempt replaces the first. Within one attempt, a name used twice stays an error.
        overwrite: ${{ github.run_attempt != '1' }}
