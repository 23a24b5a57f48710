"""Communication among workers: process groups, gradient reducers and weight averaging."""
