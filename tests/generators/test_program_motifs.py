"""Each motif of a program is well formed and runs, and Inductor rewrites what it should."""

import ast
import re
from unittest.mock import patch

import pytest

from neuri.abstract.expression import is_safe
from neuri.generators.programs.motifs import MOTIFS

torch = pytest.importorskip("torch")
SIZES = dict(zip("BCDHKLMNS", (2, 3, 8, 3, 4, 6, 5, 7, 6), strict=True))


def filled(text):
    text = re.sub(r"\b[A-Z]\b", lambda letter: str(SIZES[letter[0]]), text)
    return text.replace("DTYPE", "torch.float32")


def instance(motif):
    """Return the motif as a function that returns what no statement reads, and its arguments."""
    torch.manual_seed(0)
    tensors = {}
    for item in filled(motif.inputs).split():
        name, sizes, kind = [*item.split(":"), "float32"][:3]
        shape = [int(size) for size in sizes.split(",") if size]
        if kind.startswith("index<"):
            tensors[name] = torch.randint(int(kind.removeprefix("index<")), shape)
        else:
            tensors[name] = torch.randn(shape).to(getattr(torch, kind))
    body = filled(motif.body)
    names = [node for node in ast.walk(ast.parse(body)) if isinstance(node, ast.Name)]
    unread = {n.id for n in names} - {n.id for n in names if isinstance(n.ctx, ast.Load)}
    scope = {"torch": torch}
    exec(f"def fn({', '.join(tensors)}): {body}; return [{', '.join(sorted(unread))}]", scope)
    return scope["fn"], list(tensors.values())


@pytest.mark.parametrize("name", MOTIFS)
def test_motif_is_safe_and_runs(name):
    known = [item.partition(":")[0] for item in MOTIFS[name].inputs.split()]
    for statement in ast.parse(filled(MOTIFS[name].body)).body:
        target = statement.targets[0] if isinstance(statement, ast.Assign) else None
        is_named = isinstance(target, ast.Name | ast.Tuple)
        call = statement.value if is_named else statement
        for node in ast.walk(call):
            if isinstance(node, ast.Name) and node.id in known:
                node.id = f"_{known.index(node.id)}"
        assert is_safe(ast.unparse(call))
        if is_named:
            known += [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]
    assert len(set(known)) == len(known)
    fn, arguments = instance(MOTIFS[name])
    fn(*arguments)


class Rewritten(BaseException):
    """Ends a compilation before any kernel is built."""


def rewrites(name):
    """Return Inductor's counters after its passes have run on the motif."""
    from torch._dynamo.utils import counters
    from torch._inductor import config

    fn, arguments = instance(MOTIFS[name])
    torch.compiler.reset()
    counters.clear()
    with (
        patch("torch._inductor.graph.GraphLowering.compile_to_module", side_effect=Rewritten),
        config.patch(fx_graph_cache=False),
        torch.no_grad(),
        pytest.raises(Rewritten),
    ):
        torch.compile(fn)(*arguments)
    return counters["inductor"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("name", "counter"),
    [
        ("attention_divided", "fuse_attention"),
        ("mm_add", "pattern_matcher_count"),
        ("split_cat", "pattern_matcher_count"),
        ("cumsum_of_full", "pattern_matcher_count"),
    ],
)
def test_pattern_fires(name, counter):
    assert rewrites(name)[counter] > 0
