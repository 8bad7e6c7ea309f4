"""A node's usage over time, and the NodeMetric status made from it. No I/O."""
