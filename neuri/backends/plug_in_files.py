"""Running a back end's file, and finding the files beside it that it imports.

A compiler's own environment imports this file, so it needs nothing beyond the standard library.
"""

import modulefinder
import os
import runpy
import sys
from typing import Any


def run_file(path: str, imports_beside_it: bool = True) -> dict[str, Any]:
    """Return the file's names. An installed package comes before a file beside it."""
    if imports_beside_it and (folder := os.path.dirname(os.path.abspath(path))) not in sys.path:
        sys.path.append(folder)
    return runpy.run_path(path)


def with_files_beside_it(path: str) -> list[str]:
    """List the file, and the Python files under its folder that it imports, directly or not."""
    finder = modulefinder.ModuleFinder([os.path.dirname(path)], excludes=["neuri"])
    finder.run_script(path)
    files = [getattr(module, "__file__", None) for module in finder.modules.values()]
    return [file for file in files if file and file.endswith(".py")]
