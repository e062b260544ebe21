"""Checking and timing beside the rivals, for `lswm-kernels bench` and benchmarks/speed."""
