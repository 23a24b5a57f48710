"""One file for each `mpt` command."""
