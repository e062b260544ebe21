"""The recurrence in Triton, for every width and GPU vendor. See docs/triton.md."""
