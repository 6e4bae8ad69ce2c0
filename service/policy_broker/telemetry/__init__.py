"""Events, metrics and status. They watch the flow and never steer it."""
