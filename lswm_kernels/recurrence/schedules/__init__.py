"""Ways to cut one call into several sweeps, on top of any backend."""
