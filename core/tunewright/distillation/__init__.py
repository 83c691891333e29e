"""What `distill` does before it trains: reading inputs, asking the teacher, and choosing what to ask."""
