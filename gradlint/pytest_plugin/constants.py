"""What the options' help and the plugin's parts both name."""

MARKER = "no_gradlint"
RULES_MARKER = "gradlint"
DEFAULT_MAX_CALLS = 8
