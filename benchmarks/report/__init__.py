"""From results to tables, a summary and a chart."""
