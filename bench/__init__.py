"""Benchmarks and the fault drill. All traffic is on loopback, and every run is bounded."""
