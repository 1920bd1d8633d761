"""Measures how long a request waits for a worker. All times are in seconds."""
