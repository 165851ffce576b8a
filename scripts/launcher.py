"""The `hearthd` command. In the wheel this is hearthd_app/__init__.py, beside the checkout's top level.

That keeps names as common as `app` and `settings` out of site-packages.
"""

import runpy
import sys
from pathlib import Path


def main() -> None:
    folder = Path(__file__).resolve().parent
    if sys.argv[1:2] in (["install"], ["uninstall"]):
        # The installer brings the dependencies, so it must not wait for them to be imported.
        runpy.run_path(str(folder / "systemd" / "install.py"))["main"]()
        return
    sys.path.insert(0, str(folder))
    import app

    app.main()
