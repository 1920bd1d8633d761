"""From a request to its rules and its identity, and from a decision to a response."""
