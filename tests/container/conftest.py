"""The image, built and run for real. That takes minutes and root, so only `make test-container` does it."""

import os

collect_ignore_glob = [] if os.environ.get("TEST_CONTAINER") else ["*.py"]
