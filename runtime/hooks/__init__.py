"""The patches that route to the recorder what a torch function mode is never shown."""
