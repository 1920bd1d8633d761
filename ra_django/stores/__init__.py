"""The stores in which workers share counters and published rules."""
