"""Descriptions, warnings and client lookups shared by the admin and the commands."""
