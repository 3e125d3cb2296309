"""What each model has done, and its export to Prometheus."""
