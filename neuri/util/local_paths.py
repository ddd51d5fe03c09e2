"""Shortening the paths that belong to the user's machine, in text that is to be published."""

import contextlib
import os
import re
import sysconfig
import tempfile

import neuri

# A path starts here, and not inside a URL, a relative path or another path.
_START = r"(?:(?<=file://)|(?<=\s-[IL])|(?<![\w/.~>-]))"
_END = r"(?![\w-]|\.\w)"
_NAME = r"""[^\s/"'`<>:,;()\[\]]+"""
_URL = r"\b(?!file:)[a-z][a-z\d+.-]*://\S+"
_PACKAGES = re.compile(rf"{_START}(?:/{_NAME})+?/(?:site|dist)-packages/")
_LIBRARY = re.compile(rf"{_START}(?:/{_NAME})+?/lib(?:64)?/(?=python3\.\d+/)")
# The folders that `tempfile` and a sandbox make have other names each time.
_RANDOM_FOLDERS = rf"(?:/(?:tmp|neuri-|torchinductor_){_NAME}(?=/)|/\d+(?=/))*"


def _folders() -> list[tuple[str, str]]:
    """List each local folder's pattern with what stands for it, the deepest folders first."""
    folders = dict.fromkeys(("/tmp", "/var/tmp", tempfile.gettempdir()), "<tmp>")
    folders[os.path.dirname(neuri.__file__)] = "neuri"
    folders |= {sysconfig.get_path(name): "site-packages" for name in ("purelib", "platlib")}
    with contextlib.suppress(FileNotFoundError):
        folders.setdefault(os.getcwd(), ".")
    folders[os.path.expanduser("~")] = "~"
    folders = {os.path.realpath(path): short for path, short in folders.items()} | folders
    return [
        (re.escape(path) + _END + (_RANDOM_FOLDERS if short == "<tmp>" else ""), short)
        for path, short in sorted(folders.items(), key=lambda item: -len(item[0]))
        if os.path.isabs(path) and path != os.sep
    ]


def without_local_paths(text: str) -> str:
    """Shorten the paths of packages, and those under the home, working and temporary folders.

    Any other stays as it is, such as a node's name or the path at which a compiler was built.
    """
    folders = _folders()

    def shortened(part: str) -> str:
        # These are first, since their path may hold a space.
        for pattern, short in folders:
            if short == "site-packages":
                part = re.sub(_START + pattern, short, part)
        part = _LIBRARY.sub("", _PACKAGES.sub("site-packages/", part))
        for pattern, short in folders:
            part = re.sub(_START + pattern, short, part)
        return part

    parts = re.split(f"({_URL})", text)
    return "".join(part if at % 2 else shortened(part) for at, part in enumerate(parts))
