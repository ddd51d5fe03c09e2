"""Known bugs: YAML files in `patches/` with a back end, versions, a signature and a link."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import yaml
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from neuri.errors import UsageError, unknown
from neuri.report.finding import Finding
from neuri.util.atomic_write import shipped, write_atomic
from neuri.util.safe_read import read_yaml

_SUFFIXES = (".yaml", ".yml")


def _specifier(versions: str) -> SpecifierSet:
    """Parse a range of versions. A bare version stands for itself."""
    return SpecifierSet(f"=={versions}" if versions[:1].isdigit() else versions)


class KnownBug(msgspec.Struct):
    backend: str = ""
    signature: str = ""
    # As pip takes them, such as ">=1.20,<1.33". Empty for every version.
    versions: str = ""
    link: str = ""
    note: str = ""

    def __post_init__(self) -> None:
        for key, value in msgspec.structs.asdict(self).items():
            setattr(self, key, value.strip())
        if not (self.backend and self.signature):
            raise UsageError(f"it has no {'signature' if self.backend else 'backend'}")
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
        entry = {
            key: value for key, value in msgspec.to_builtins(self).items() if value or key != "note"
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(entry, sort_keys=False, allow_unicode=True, width=1000)
        write_atomic(path, text.encode())


def onwards_from(version: str) -> str:
    """Return the range of versions from this one on, which is a new known bug's default."""
    try:
        return f">={Version(version).base_version}"
    except InvalidVersion:
        return ""


def _entry(entry: Any) -> KnownBug:
    for key in entry if isinstance(entry, dict) else ():
        if key not in KnownBug.__struct_fields__:
            raise unknown("key", key, KnownBug.__struct_fields__)
    return msgspec.convert(entry, KnownBug)


def read_known(path: Path) -> list[KnownBug]:
    """Read a file that holds one known bug, or a list."""
    # Every scalar stays text, or the version 1.20 would become 1.2.
    document = read_yaml(path, as_text=True)
    try:
        return [*map(_entry, document if isinstance(document, list) else filter(None, [document]))]
    except (UsageError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is not a valid file of known bugs: {error}") from error


def _identity(backend: str, signature: str) -> tuple[str, ...]:
    """Return what a bug is looked up by. A pasted signature may have other line breaks."""
    return backend.lower(), *signature.split()


class KnownBugs:
    def __init__(self, bugs: Iterable[KnownBug] = ()) -> None:
        self._bugs: dict[tuple[str, ...], list[KnownBug]] = {}
        for bug in bugs:
            self._bugs.setdefault(_identity(bug.backend, bug.signature), []).append(bug)

    @classmethod
    def load(cls, folder: Path) -> "KnownBugs":
        """Read the known bugs in the user's folder, and those that come with this package."""
        folders = dict.fromkeys(path.resolve() for path in (folder, shipped("patches")))
        paths = [path for folder in folders for path in sorted(folder.glob("[!.]*"))]
        files = [path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file()]
        return cls(bug for path in files for bug in read_known(path))

    def label(self, finding: Finding, version: str | None = None) -> bool:
        """Set the finding's `known` and `link`, and return whether that changed them."""
        signatures = finding.signature, finding.former_signature or ""
        identities = [_identity(finding.backend, signature) for signature in signatures]
        listed = [bug for identity in identities for bug in self._bugs.get(identity, ())]
        bugs = [bug for bug in listed if bug.holds_for(version or finding.version)]
        before = finding.known, finding.link
        finding.known, finding.link = bool(bugs), bugs[0].link if bugs else ""
        return before != (finding.known, finding.link)
