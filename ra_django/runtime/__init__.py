"""The per-process service container and the request handler."""
