"""The `mpt` command: typer commands and rich views."""
