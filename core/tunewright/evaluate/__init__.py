"""Episodes to metrics, paired verdicts and the report."""
