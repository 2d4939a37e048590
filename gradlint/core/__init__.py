"""The types and tables that every layer shares. Imports nothing else of gradlint's."""
