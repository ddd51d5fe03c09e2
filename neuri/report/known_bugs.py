"""Known bugs: YAML files in `patches/` with a back end, versions, a signature and a link."""

import re
from collections.abc import Iterable
from itertools import starmap
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec import UNSET
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from neuri.errors import UsageError, unknown
from neuri.report.finding import Finding
from neuri.triage.cause import Cause, same_bug
from neuri.triage.grade import Grade
from neuri.util.atomic_write import shipped, write_atomic
from neuri.util.safe_read import read_yaml

_SUFFIXES = (".yaml", ".yml")


def _specifier(versions: str) -> SpecifierSet:
    """Parse a range of versions. A bare version stands for itself."""
    return SpecifierSet(f"=={versions}" if versions[:1].isdigit() else versions)


def _words(signature: str) -> list[str]:
    """Split a signature, since a pasted one may have other line breaks."""
    return signature.split()


class KnownBug(msgspec.Struct):
    backend: str = ""
    signature: str = ""
    # As pip takes them, such as ">=1.20,<1.33". Empty for every version.
    versions: str = ""
    link: str = ""
    note: str = ""
    # Any other than `bug` regrades the finding, and does not make it a known bug.
    grade: Grade = Grade.BUG
    # With these, any form of the same bug matches. Without, only one that has had the signature.
    causes: list[Cause] = []

    def __post_init__(self) -> None:
        for key, value in msgspec.structs.asdict(self).items():
            if type(value) is str:
                setattr(self, key, value.strip())
        if not (self.backend and (self.signature or self.causes)):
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

    def matches(self, finding: Finding) -> bool:
        if self.causes and finding.causes:
            pairs = ((ours, theirs) for ours in self.causes for theirs in finding.causes)
            return _words(self.signature) == _words(finding.signature) or any(
                starmap(same_bug, pairs)
            )
        return bool(self.signature) and _words(self.signature) in map(_words, finding.signatures)

    def save(self, path: Path) -> None:
        unsaid = {"note": "", "grade": Grade.BUG, "causes": []}
        fields = msgspec.json.decode(msgspec.json.encode(self)).items()
        entry = {key: value for key, value in fields if value != unsaid.get(key)}
        path.parent.mkdir(parents=True, exist_ok=True)
        text = yaml.safe_dump(
            entry, sort_keys=False, default_flow_style=False, allow_unicode=True, width=1000
        )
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
    return msgspec.convert(entry, KnownBug, strict=False)


def read_known(path: Path) -> list[KnownBug]:
    """Read a file that holds one known bug, or a list."""
    # Every scalar stays text, or the version 1.20 would become 1.2.
    document = read_yaml(path, as_text=True)
    try:
        return [*map(_entry, document if isinstance(document, list) else filter(None, [document]))]
    except (UsageError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is not a valid file of known bugs: {error}") from error


class KnownBugs:
    def __init__(self, bugs: Iterable[KnownBug] = ()) -> None:
        self._bugs: dict[str, list[KnownBug]] = {}
        for bug in bugs:
            self._bugs.setdefault(bug.backend.lower(), []).append(bug)

    @classmethod
    def load(cls, folder: Path) -> "KnownBugs":
        """Read the known bugs in the user's folder, and those that come with this package."""
        folders = dict.fromkeys(path.resolve() for path in (folder, shipped("patches")))
        paths = [path for folder in folders for path in sorted(folder.glob("[!.]*"))]
        files = [path for path in paths if path.suffix.lower() in _SUFFIXES and path.is_file()]
        return cls(bug for path in files for bug in read_known(path))

    def has_bugs_of(self, backend: str) -> bool:
        return any(bug.grade is Grade.BUG for bug in self._bugs.get(backend.lower(), ()))

    def label(self, finding: Finding, version: str | None = None) -> bool:
        """Set the finding's `known`, `link` and `grade`, and return whether that changed them."""
        listed = (
            bug for bug in self._bugs.get(finding.backend.lower(), ()) if bug.matches(finding)
        )
        bugs = [bug for bug in listed if bug.holds_for(version or finding.version)]
        before = finding.known, finding.link, finding.grade
        finding.known = any(bug.grade is Grade.BUG for bug in bugs)
        finding.link = next((bug.link for bug in bugs if bug.link), "")
        finding.grade, finding.own_grade = finding.own_grade or finding.grade, UNSET
        regraded = next((bug.grade for bug in bugs if bug.grade is not Grade.BUG), None)
        if regraded and finding.graded is Grade.BUG:
            finding.grade, finding.own_grade = regraded, Grade.BUG
        return before != (finding.known, finding.link, finding.grade)
