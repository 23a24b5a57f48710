"""Running on several hosts: node 0 leads, and the others follow it over TCP."""
