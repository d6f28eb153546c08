"""From saved results to tables, verdicts and a chart."""
