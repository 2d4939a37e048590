"""The language server: the static pass, on an editor's open buffers."""
