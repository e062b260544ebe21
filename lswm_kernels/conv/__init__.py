"""The FFT long convolution and the layers built on it.

A call travels one way: `layers` or `functional` checks it, `ops` ties it into torch, and one of the
`backends` runs it.
"""

from lswm_kernels.conv import migrations
from lswm_kernels.conv.integrations import flops  # noqa: F401 - registers itself with torch

migrations.keep_paths_of_moved_classes()
