name: gradlint
description: Find wrong and missing gradients in PyTorch code, as annotations and a job summary.
branding:
  icon: trending-down
  color: blue

inputs:
  command:
    description: >-
      `check` reads the source, and needs nothing installed. `test` and `trace` run the code, so an
      earlier step must install the project and torch.
    default: check
  args:
    description: The paths, targets and flags of the command, quoted as in a shell.
    default: ""
  python:
    description: The Python to use, 3.10 or newer. For `test` and `trace`, that of the project.
    default: python
  working-directory:
    description: Where to run the command.
    default: .

runs:
  using: composite
  steps:
    # The inputs travel as variables, so that no shell takes them for code.
    - name: Install and run gradlint
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        GRADLINT_PYTHON: ${{ inputs.python }}
        GRADLINT_COMMAND: ${{ inputs.command }}
        GRADLINT_ARGS: ${{ inputs.args }}
      run: '"$GRADLINT_PYTHON" "$GITHUB_ACTION_PATH/.ci/action.py" "$GRADLINT_COMMAND" "$GRADLINT_ARGS"'
