"""Memory and cores on each operating system. `system` is the module for the current one.

All three modules have the same functions. `machine` derives defaults and cache paths from them, and
`hardware` has the planner's description of a machine.
"""

import sys

if sys.platform == "win32":
    from flashstream.systems import windows as system
elif sys.platform == "darwin":
    from flashstream.systems import macos as system
else:
    from flashstream.systems import linux as system

__all__ = ["system"]
