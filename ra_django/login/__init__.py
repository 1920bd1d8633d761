"""Tracking of password checks and known devices."""
