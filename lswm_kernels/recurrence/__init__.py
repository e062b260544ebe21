"""The LSWM recurrence.

A call travels one way: `layers` or `functional` checks it, `ops` ties it into torch, `schedules`
may cut it up in time, and one of the `backends` runs it.
"""

from lswm_kernels.recurrence import migrations
from lswm_kernels.recurrence.integrations import flops  # noqa: F401 - registers itself with torch

migrations.keep_paths_of_moved_classes()
