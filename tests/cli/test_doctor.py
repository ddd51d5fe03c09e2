import pytest

from tests.helpers import hide, planted, read


def test_working_back_end_catches_both_planted_faults(cli):
    done = cli("doctor", "backend.type=onnxruntime", "out.json=doctor.json")
    (found,) = read("doctor.json")["backends"]
    assert (done.code, done.out.splitlines()[-1]) == (0, "Ready to fuzz onnxruntime.")
    assert [found[key] for key in ("runs", "catches_wrong_result", "catches_crash")] == [True] * 3
    assert found["version"] in done.out


def test_missing_extras_get_their_fix_and_are_no_error(cli, monkeypatch):
    same_name = ("tvm", "openvino", "iree", "onnxscript", "onnxslim", "onnxsim")
    hide(monkeypatch, *same_name, "torch", "tensorflow", "cv2")
    monkeypatch.setenv("PATH", "")
    done = cli("doctor", "out.json=doctor.json")
    statuses = {row["backend"]: row["status"] for row in read("doctor.json")["backends"]}
    missing = dict.fromkeys((*same_name, "pt2", "torchjit", "xla", "tflite", "opencv"), "missing")
    assert (done.code, statuses) == (0, {"onnxruntime": "ok", **missing})
    for extra in (*same_name, "torch", "tensorflow", "opencv"):
        assert f"neuri-fuzz[{extra}]" in done.out
    assert "graphviz" in done.out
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
