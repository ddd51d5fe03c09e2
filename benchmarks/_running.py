"""Starting the checkout's commands."""

import sys
from pathlib import Path


def command(name: str, *keys: str) -> list[str]:
    script = Path(__file__).resolve().parents[1] / "neuri" / "cli" / f"{name}.py"
    return [sys.executable, str(script), *keys]
