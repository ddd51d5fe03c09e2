from pathlib import Path

import pytest

from tests.helpers import planted, read


def test_working_back_end_catches_both_planted_faults(cli):
    done = cli("doctor", "backend.type=onnxruntime", "out.json=doctor.json")
    (found,) = read("doctor.json")["backends"]
    assert (done.code, done.out.splitlines()[-1]) == (0, "Ready to fuzz onnxruntime.")
    assert [found[key] for key in ("runs", "catches_wrong_result", "catches_crash")] == [True] * 3
    assert found["version"] in done.out


def test_missing_extras_get_their_fix_and_are_no_error(cli, monkeypatch):
    for name in ("tvm", "torch", "tensorflow"):
        Path(f"{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setenv("PATH", "")
    done = cli("doctor", "out.json=doctor.json")
    statuses = {row["backend"]: row["status"] for row in read("doctor.json")["backends"]}
    missing = dict.fromkeys(("tvm", "pt2", "torchjit", "xla", "tflite"), "missing")
    assert (done.code, statuses) == (0, {"onnxruntime": "ok", **missing})
    for fix in ("neuri-fuzz[tvm]", "neuri-fuzz[torch]", "neuri-fuzz[tensorflow]", "graphviz"):
        assert fix in done.out
    assert cli("doctor", "backend.type=tvm").code == 2


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (planted("import"), "libplanted.so"),
        (planted("everything"), "no device"),
        (planted("wrong", "Relu"), "mismatch on a three-node model"),
        (planted("stale"), "MISSED"),
    ],
)
def test_broken_back_end_is_explained(cli, keys, words):
    done = cli("doctor", *keys)
    assert (done.code, words in done.out, "fix: " in done.out) == (2, True, True)
