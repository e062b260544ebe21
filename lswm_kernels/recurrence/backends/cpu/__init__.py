"""The recurrence in vectorised C++. See docs/cpu.md."""
