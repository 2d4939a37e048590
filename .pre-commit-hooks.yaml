- id: gradlint
  name: gradlint
  description: Find wrong and missing gradients in custom PyTorch autograd Functions.
  entry: gradlint check --force-exclude
  language: python
  types_or: [python, jupyter]
  # One process reads the modules that the files share only once.
  require_serial: true
  minimum_pre_commit_version: "2.9.2"
