"""xbatcher 0.4's API on tilewise: `import tilewise.xbatcher as xbatcher`.

Importing this module registers the xarray accessors `.batch`, `.torch` and `.tf`.
"""

from tilewise.xbatcher import testing
from tilewise.xbatcher.accessors import BatchAccessor
from tilewise.xbatcher.generators import BatchGenerator, BatchSchema
from tilewise.xbatcher.util.print_versions import show_versions

# The xbatcher release whose API this is, for scripts that check it.
__version__ = "0.4.0"

__all__ = ["BatchAccessor", "BatchGenerator", "BatchSchema", "show_versions", "testing"]
