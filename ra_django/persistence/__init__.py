"""Database helpers, durable counters, the host and site registries and SQLite locking."""
