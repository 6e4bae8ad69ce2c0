"""Running as processes: a worker, the supervisor of several, and the metrics port."""
