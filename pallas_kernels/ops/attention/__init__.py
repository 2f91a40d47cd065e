"""Multi-head attention over whole sequences."""
