"""The recurrence on NVIDIA tensor cores. See docs/cuda.md."""
