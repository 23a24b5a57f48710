"""How workers meet: process groups, links and weight averaging."""
