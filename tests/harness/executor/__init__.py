"""Executes PTX on the CPU, and stops at what a GPU forbids. See docs/development.md."""
