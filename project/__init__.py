"""A small site that demonstrates ra_django. `make demo` serves it."""
