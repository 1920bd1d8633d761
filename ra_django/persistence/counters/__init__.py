"""Durable counters. The database has their records, and a store is a cache of those."""
