import os
import tempfile

import numpy as np
import pytest

from neuri.util.local_paths import without_local_paths


@pytest.fixture(autouse=True)
def _home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ann lee")


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("cannot open /home/ann lee/models/a.onnx.", "cannot open ~/models/a.onnx."),
        ('File "{cwd}/mine.py", line 3', 'File "./mine.py", line 3'),
        ('File "{numpy}", line 1', 'File "site-packages/numpy/__init__.py", line 1'),
        ("/opt/env/lib/python3.12/site-packages/tvm/a.py:3", "site-packages/tvm/a.py:3"),
        ("(/opt/py/lib/python3.12/runpy.py)", "(python3.12/runpy.py)"),
        ("g++ {tmp}/neuri-x8_k2/tmpab12/k.cpp -I/home/ann lee/h", "g++ <tmp>/k.cpp -I~/h"),
        ("file:///home/ann lee/a", "file://~/a"),
    ],
)
def test_local_path_is_shortened(text, short):
    text = text.format(cwd=os.getcwd(), numpy=np.__file__, tmp=tempfile.gettempdir())
    assert without_local_paths(text) == without_local_paths(short) == short


@pytest.mark.parametrize(
    "text",
    [
        "see https://example.org/tmp/lib/python3.11/site-packages/a?next=/tmp/b",
        "Name:'/layer/MatMul' and /tmp_1/Add, /block/tmp/Add",
        "/onnxruntime_src/onnxruntime/core/graph/graph.cc:1234 void",
        'File "/project/src/relax/ir/block_builder.cc", line 67',
        "/home/ann leeds/a and 3/tmp",
    ],
)
def test_other_text_stays(text):
    assert without_local_paths(text) == text


def test_root_as_the_working_folder_changes_nothing(monkeypatch):
    monkeypatch.chdir("/")
    assert without_local_paths("/layer/MatMul / 2") == "/layer/MatMul / 2"
