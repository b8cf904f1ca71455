"""The admin port: its API, the metrics and the dashboard."""
