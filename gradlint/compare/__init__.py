"""`gradlint compare`: runs two programs, and reports where their gradients part."""
