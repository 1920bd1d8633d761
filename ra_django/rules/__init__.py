"""Rule parsing and compiled rules. This package does no I/O."""
