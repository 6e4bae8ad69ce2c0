"""`make soak`: minutes of churn against a real broker, with every action of the reference players checked."""
