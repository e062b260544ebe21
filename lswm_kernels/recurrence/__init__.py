"""The LSWM recurrence.

A call travels one way: `layers` or `functional` checks it, `resolve` decides how it runs, `ops`
ties it into autograd, `schedules` may cut it up in time, and one of the `backends` runs it.
"""
