"""The devices of this host, and what each can do."""
