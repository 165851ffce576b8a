"""hearthd under a real systemd, in a virtual machine. It takes minutes, so only `make test-vm` runs it."""

import os

collect_ignore_glob = [] if os.environ.get("TEST_VM") else ["*.py"]
