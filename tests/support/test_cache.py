import pytest

from neuri.abstract.dtypes import F64
from neuri.abstract.usage import Usage
from neuri.backends.base import BackendSpec
from neuri.backends.registry import create
from neuri.support import cache as support
from neuri.support.cache import SupportCache, UnsupportedUsage

CONV = UnsupportedUsage.of(Usage("core.Conv1d", F64), "no kernel")
ERF = UnsupportedUsage.of(Usage("core.Erf", F64, 2, frozenset(["odd"])), "no kernel")


def cache(name="onnxruntime", version="1", **settings):
    return SupportCache(create(BackendSpec(name, **settings)), version)


def stored(*gaps):
    first = cache()
    first.add(gaps)
    first.save()
    return first


@pytest.mark.parametrize(
    "other", [{"name": "tvm"}, {"version": "2"}, {"optmax": False}, {"options": {"threads": 2}}]
)
def test_cache_belongs_to_one_build_and_configuration(other):
    stored(CONV, ERF)
    assert cache().gaps == [CONV, ERF]
    assert cache(**other).gaps == []


def test_cache_belongs_to_one_catalogue(monkeypatch):
    stored(CONV)
    monkeypatch.setattr(support, "fingerprint", lambda: "another")
    assert cache().gaps == []


def test_two_runs_at_once_keep_each_others_gaps():
    slow = cache()
    stored(CONV)
    slow.add([ERF])
    slow.save()
    assert set(cache().gaps) == {CONV, ERF}


def test_wider_gap_replaces_a_narrower_one():
    wide = UnsupportedUsage.of(Usage("core.Erf"), "none at all")
    assert stored(ERF, wide, ERF).gaps == [wide]


@pytest.mark.parametrize("content", ["{", '{"format": 1}', '{"format": 1, "gaps": [3]}'])
def test_damaged_cache_is_learnt_again(content):
    stored(CONV).path.write_text(content)
    assert cache().gaps == []
    stored(ERF)
    assert cache().gaps == [ERF]
