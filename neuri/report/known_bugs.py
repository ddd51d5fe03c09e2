"""Known bugs: YAML files in `patches/` with a back end, versions, a signature and a link."""

import re
from collections.abc import Iterable, MutableMapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from neuri.errors import UsageError, unknown
from neuri.util.atomic_write import shipped, write_atomic
from neuri.util.safe_read import read_yaml

_SUFFIXES = (".yaml", ".yml")


def _specifier(versions: str) -> SpecifierSet:
    """A bare version stands for itself."""
    return SpecifierSet(f"=={versions}" if versions[:1].isdigit() else versions)


class KnownBug(NamedTuple):
    backend: str
    signature: str
    # As pip takes them, such as ">=1.20,<1.33". Empty for every version.
    versions: str = ""
    link: str = ""
    note: str = ""

    def check(self) -> None:
        if self.link and not re.fullmatch(r"https?://\S+", self.link):
            raise UsageError(f"the link must start with http:// or https://, not {self.link!r}")
        try:
            _specifier(self.versions)
        except InvalidSpecifier:
            raise UsageError(
                f"the versions must be a range such as '>=1.20,<1.33', not {self.versions!r}"
            ) from None

    def holds_for(self, version: str) -> bool:
        try:
            release = Version(version).base_version
        except InvalidVersion:
            return not self.versions
        return any(_specifier(self.versions).contains(v, True) for v in (version, release))

    def save(self, path: Path) -> None:
        entry = {key: value for key, value in self._asdict().items() if value or key != "note"}
        path.parent.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(entry, sort_keys=False, allow_unicode=True, width=1000)
        write_atomic(path, text.encode())


def onwards_from(version: str) -> str:
    """The range that a bug is taken to live in until someone knows better."""
    try:
        return f">={Version(version).base_version}"
    except InvalidVersion:
        return ""


def _entry(entry: Any) -> KnownBug:
    if not isinstance(entry, dict):
        raise UsageError("a known bug has the keys backend, versions, signature and link")
    for key, value in entry.items():
        if key not in KnownBug._fields:
            raise unknown("key", key, KnownBug._fields)
        if not isinstance(value, str):
            raise UsageError(f"its {key} must be text; put it in quotes")
    for key in ("backend", "signature"):
        if not entry.get(key):
            raise UsageError(f"it has no {key}")
    bug = KnownBug(**{key: value.strip() for key, value in entry.items()})
    bug.check()
    return bug


def read_known(path: Path) -> list[KnownBug]:
    """A file holds one, or a list."""
    # Every scalar stays text, or the version 1.20 would become 1.2.
    document = read_yaml(path, as_text=True)
    try:
        return [*map(_entry, document if isinstance(document, list) else filter(None, [document]))]
    except UsageError as error:
        raise UsageError(f"{path} is not a valid file of known bugs: {error}") from error


def _identity(backend: str, signature: str) -> tuple[str, ...]:
    """A signature that was pasted from the page may be wrapped, or have other spaces."""
    return backend.lower(), *signature.split()


class KnownBugs:
    def __init__(self, bugs: Iterable[KnownBug] = ()) -> None:
        self._bugs: dict[tuple[str, ...], list[KnownBug]] = {}
        for bug in bugs:
            self._bugs.setdefault(_identity(bug.backend, bug.signature), []).append(bug)

    @classmethod
    def load(cls, folder: Path) -> "KnownBugs":
        """Those in the user's folder, and those that come with this package."""
        folders = dict.fromkeys(path.resolve() for path in (folder, shipped("patches")))
        paths = [path for folder in folders for path in sorted(folder.glob("[!.]*"))]
        files = [path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file()]
        return cls(bug for path in files for bug in read_known(path))

    def label(self, finding: MutableMapping[str, Any], version: str | None = None) -> bool:
        """Set its `known` and `link`, and return whether that changed them."""
        version = version or str(finding["versions"].get(finding["backend"], ""))
        listed = self._bugs.get(_identity(finding["backend"], finding["signature"]), ())
        bugs = [bug for bug in listed if bug.holds_for(version)]
        before = finding["known"], finding["link"]
        finding["known"], finding["link"] = bool(bugs), bugs[0].link if bugs else ""
        return before != (finding["known"], finding["link"])
