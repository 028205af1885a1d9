"""What the commands other than `run` do: plan, warm, verify, inspect, gc and concatenate."""
