"""Copies of the user's patches and plug-ins, uploaded to a cluster's machine."""

import hashlib
import os
from collections.abc import Mapping

_VARIABLE = "NEURI_UPLOADED"


def _place(folder: str, name: str) -> str:
    if os.path.isabs(name):
        # Files that lie beside each other stay so, since a plug-in may import them.
        return folder + os.path.normpath(name)
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:12]
    return os.path.join(folder, f"{digest}-{os.path.basename(name)}")


def unpack(files: Mapping[str, bytes], folder: str) -> None:
    """Write the files, keyed by the user's paths, for `local_path` here and in child processes."""
    for name, content in files.items():
        os.makedirs(os.path.dirname(_place(folder, name)), exist_ok=True)
        with open(_place(folder, name), "wb") as file:
            file.write(content)
    os.environ[_VARIABLE] = folder


def local_path(name: str) -> str:
    """The path of the copy, or the name itself if there is none."""
    folder = os.environ.get(_VARIABLE)
    return _place(folder, name) if folder and os.path.isfile(_place(folder, name)) else name
