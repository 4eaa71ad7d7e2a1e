"""The child process of `Runner.call`: MODULE:FUNCTION, then its arguments as a JSON list."""

import json
import sys
from pkgutil import resolve_name

if __name__ == "__main__":
    print(json.dumps(resolve_name(sys.argv[1])(*json.loads(sys.argv[2]))))
