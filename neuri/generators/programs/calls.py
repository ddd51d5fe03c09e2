"""Adding one call to a program: a recorded one, a catalogue operator, a view or a write."""

import math
from collections.abc import Sequence
from dataclasses import replace
from random import Random

import numpy as np

from neuri.abstract.dtypes import BOOL, I64, DType
from neuri.abstract.graph import Case, InvalidGraph
from neuri.abstract.samples import Entry
from neuri.abstract.tensor import TensorType
from neuri.formats.python.program_writer import as_recorded
from neuri.generators.context import GenContext
from neuri.generators.programs import edits, redraw
from neuri.generators.programs.builder import Fresh, Operand, ProgramBuilder
from neuri.generators.programs.redraw import Drawn, draw_dtype, random_tensor
from neuri.ops.recorded import recorded_node

_TRIES = 6
_LARGEST_INPUT = 5000
_IN_PLACE_SHARE, _OUT_SHARE, _EDGE_SHARE, _EMPTY_SHARE = 0.2, 0.12, 0.1, 0.05
_VIEWS = (
    *("_0.transpose({axis}, -1)", "_0.narrow({axis}, {start}, {length})", "_0.view(-1)"),
    *("_0.select({axis}, {start})", "_0[{start}::2]", "_0[..., :{length}]", "_0.unsqueeze({axis})"),
    *("_0.unfold({axis}, {window}, {step})", "_0.diagonal({offset}, -1, 0)", "_0.squeeze()"),
    *("_0.split({length}, {axis})[-1]", "_0.unbind({axis})[{start}]", "_0.chunk(2, {axis})[0]"),
    *("_0.as_strided(({length},), ({step},))", "_0.view(torch.{dtype})", "_0.movedim({axis}, 0)"),
    *("_0.real", "_0.imag", "_0.conj()", "_0.detach()", "_0.flatten()", "_0.expand(2, *SHAPE)"),
)
# `_1` has the type of `_0`, `_2` indexes its first axis, and `_3` is a mask.
_WRITES = (
    *("_0.mul_({number})", "_0.add_({number})", "_0.fill_({number})", "_0.zero_()", "_0.neg_()"),
    *("_0.add_(_1)", "_0.copy_(_1)", "_0.sub_(_1)", "_0.add_(_0.flip({axis}))", "_0[{start}] = 1"),
    *("_0.copy_(_0.roll(1, {axis}))", "_0[_2] = _1[:2]", "_0.index_put_((_2,), _1[:2])"),
    *("_0.index_put_((_2,), _1[:2], accumulate=True)", "_0.index_add_(0, _2, _1[:2])"),
    *("_0.masked_fill_(_3, {number})", "_0[_3] = {number}", "_0.index_fill_(0, _2, {number})"),
)
# What real programs have between their larger operators, and what compilers fuse or rewrite.
_COMMON = (
    *("_0 + _1", "_0 * _1", "_0 - {number}", "_0 * {number}", "-_0", "_0.abs()", "_0 > _1"),
    *("_0.flip({axis})", "_0.roll({step}, {axis})", "_0.repeat_interleave(2, {axis})"),
    *("torch.cat([_0, _0], {axis})", "torch.cat([_0, _1], {axis})", "torch.stack([_0, _1], -1)"),
    *("_0.sum()", "_0.sum({axis})", "_0.amax({axis})", "_0.amin()", "_0.argmax({axis})"),
    *("_0.cumsum({axis})", "_0.to(torch.{dtype})", "_0.contiguous()", "_0.clone()", "_0[_2]"),
    *("torch.where(_3, _0, _1)", "torch.nn.functional.pad(_0, ({offset}, {step}))"),
    *("torch.full_like(_0, {number})", "_0.prod({axis})", "_0.any({axis})", "_0.sign()"),
    *("_0.clamp(min={number})", "torch.minimum(_0, _1)", "_0 // 3", "_0 % 3", "_0.t()"),
    *("_0 + _1 if _0.shape[0] > 3 else _0 - _1", "sum(list(_0.unbind({axis})))"),
)
# They return a changed copy, which a compiler may make in place if it thinks the operand dead.
_UPDATES = (
    *("torch.select_scatter(_0, _1[0], 0, {start})", "torch.slice_scatter(_0, _1[:1], 0, 0, 1)"),
    *("_0.index_put((_2,), _1[:2], accumulate=True)", "_0.index_put((_2,), _1[:2])"),
    *("_0.index_add(0, _2, _1[:2])", "_0.index_copy(0, _2, _1[:2])", "_0.masked_scatter(_3, _1)"),
    *("torch.diagonal_scatter(_0, _1.diagonal())", "_0.clone()"),
)
_BRANCHES = ("_0 + _1 if _0.sum() > 0 else _0 * _1", "_0 * _0.flatten()[0].item()")


def _add_with_out(
    builder: ProgramBuilder, random: Random, call: Drawn, given: list[Operand]
) -> None:
    """Replace the last call by its `out=` form, if that is valid."""
    before, results = builder.case, builder.graph.nodes[-1].outputs
    types = [builder.graph.types[name] for name in results]
    if random.random() < 0.2:
        types = [
            tensor._replace(dtype=draw_dtype(random, builder.settings.dtypes)) for tensor in types
        ]
    names = ", ".join(f"_{len(given) + at}" for at in range(len(results)))
    expression = edits.with_keyword(call.expression, "out", f"({names})")
    case, operands = builder.with_inputs([random_tensor(random, tensor) for tensor in types])
    last = before.graph.nodes[-1]
    node = recorded_node(expression, [*map(str, last.inputs), *operands], results)
    builder.adopt(Case(replace(case.graph, nodes=(*before.graph.nodes[:-1], node)), case.inputs))


def _add_drawn(
    builder: ProgramBuilder, random: Random, entry: Entry, call: Drawn, given: list[Operand]
) -> bool:
    """Add the call on the `given` operands, in one of its forms."""
    may_write = builder.settings.writes_inputs
    in_place = entry.in_place and edits.as_method(call.expression, entry.in_place)
    if (
        may_write
        and in_place
        and random.random() < _IN_PLACE_SHARE
        and builder.add(in_place, given)
    ):
        return True
    before = builder.case, builder.values
    is_alone = given and all(isinstance(operand, Fresh) for operand in given)
    if not builder.add(call.expression, given):
        return False
    if may_write and entry.has_out and random.random() < _OUT_SHARE:
        _add_with_out(builder, random, call, given)
    elif is_alone and (choice := random.random()) < _EDGE_SHARE + _EMPTY_SHARE:
        # Eager mode checks less on an empty tensor, so such a call comes from one that is valid.
        edge = redraw.emptied if choice < _EMPTY_SHARE else redraw.with_edge_values
        after, (builder.case, builder.values) = (builder.case, builder.values), before
        if not builder.add(*edge(random, call)):
            builder.case, builder.values = after
    return True


def _fits(builder: ProgramBuilder, call: Drawn) -> bool:
    settings, first = builder.settings, call.operands[:1]
    has_rank = settings.ranks is None or all(x.data.ndim in settings.ranks for x in first)
    return has_rank and all(x.dtype in settings.dtypes for x in first)


def add_single(builder: ProgramBuilder, random: Random, entry: Entry, redraws: int = 1) -> bool:
    """Add a call of the entry on new inputs. Each redraw takes it further from its sample."""
    dtypes = builder.settings.dtypes
    for attempt in range(_TRIES):
        call = redraw.from_sample(random, entry, random.choice(entry.samples), dtypes)
        is_empty = any(not data.size for _, data in call.operands)
        for _ in range(redraws if attempt < _TRIES - 2 and not is_empty else 0):
            call = redraw.redrawn(random, entry, call, dtypes)
        if _fits(builder, call) and _add_drawn(builder, random, entry, call, list(call.operands)):
            return True
    return False


def live_tensors(builder: ProgramBuilder) -> list[str]:
    """List the tensors that a call may read, the newest last."""
    graph = builder.graph
    names = [*graph.inputs, *[name for node in graph.nodes for name in node.outputs]]
    return [name for name in names if graph.types[name].size]


def _partner(builder: ProgramBuilder, random: Random, fresh: Fresh, share: float) -> Operand:
    """Return the fresh operand, or at times a tensor of its type that the program has."""
    wanted = TensorType(fresh.dtype, fresh.data.shape)
    same = [name for name in live_tensors(builder) if builder.graph.types[name] == wanted]
    return random.choice(same) if same and random.random() < share else fresh


def add_reader(builder: ProgramBuilder, random: Random, entry: Entry, name: str) -> bool:
    """Add a call of the entry whose first operand is the named tensor."""
    dtype, shape = builder.graph.types[name]
    samples = [
        sample
        for sample in entry.samples
        if sample.tensors and len(sample.tensors[0].shape) == len(shape)
        if all(0 not in tensor.shape for tensor in sample.tensors)
    ]
    if dtype not in entry.dtypes or not samples:
        return False
    sample = random.choice([each for each in samples if each.dtype == dtype] or samples)
    call = Drawn(sample.expression, list(map(redraw.decoded, sample.tensors)))
    call = redraw.with_dtype(call, call.operands[0].dtype, dtype)
    sizes = dict(zip(sample.tensors[0].shape, shape, strict=True))
    call = redraw.with_sizes(call, sizes, random.random() < 0.5)
    if random.random() < 0.2:
        call = call._replace(expression=redraw.other_constant(random, call.expression))
    others = [_partner(builder, random, fresh, 0.4) for fresh in call.operands[1:]]
    return _add_drawn(builder, random, entry, call, [name, *others])


def _add_template(
    builder: ProgramBuilder, random: Random, options: Sequence[str], name: str
) -> bool:
    dtype, shape = tensor = builder.graph.types[name]
    axis = random.randrange(len(shape) or 1)
    size, rng = (shape or (1,))[axis], np.random.default_rng(random.getrandbits(32))
    if not size:
        return False
    start = random.randrange(size)
    text = random.choice(options).format(
        axis=axis,
        start=start,
        length=random.randint(1, size - start),
        window=random.randint(1, 3),
        step=random.randint(1, 4),
        offset=random.randint(-1, 1),
        number=random.choice((2, 3, 1, 0) if not dtype.is_float else (2.0, -3.0, 0.5, 1.0, 0.0)),
        dtype=draw_dtype(random, builder.settings.dtypes),
    )
    operands: list[Operand] = [
        name,
        _partner(builder, random, random_tensor(random, tensor), 0.5),
        Fresh(I64, rng.permutation((shape or (1,))[0])[:2]),
        Fresh(BOOL, np.asarray(rng.random(shape) < 0.5)),
    ]
    text = text.replace("*SHAPE", ", ".join(["-1"] * len(shape)))
    return builder.add(*edits.renumbered(text, operands))


def add_view(builder: ProgramBuilder, random: Random, name: str) -> bool:
    return _add_template(builder, random, _VIEWS, name)


def add_write(builder: ProgramBuilder, random: Random, name: str) -> bool:
    return builder.settings.writes_inputs and _add_template(builder, random, _WRITES, name)


def add_update(builder: ProgramBuilder, random: Random, name: str) -> bool:
    return _add_template(builder, random, _UPDATES, name)


def add_common(builder: ProgramBuilder, random: Random, name: str) -> bool:
    may_branch = builder.settings.whole_programs and random.random() < 0.03
    return _add_template(builder, random, _BRANCHES if may_branch else _COMMON, name)


def add_catalogue(builder: ProgramBuilder, context: GenContext, name: str) -> bool:
    """Add a catalogue operator that reads the named tensor."""
    tensor, space = builder.graph.types[name], context.space
    choices = space.choices_for(tensor, context.draw.opset)
    proposal = context.propose(choices.pick(context.draw), tensor) if choices.ops else None
    if not proposal or not proposal.positions:
        return False
    call, alone = proposal.call, context.new_builder()
    with np.errstate(all="ignore"):
        if alone.place(call, [None] * len(call.inputs), proposal.positions[0], strict=False):
            return False
    graph, inputs = alone.finish().case
    try:
        data = as_recorded(graph, graph.nodes[0]).inputs
    except InvalidGraph:
        return False
    anchor = data[0] if call.op.primary_input == 0 else next(iter(inputs))
    fresh = [str(each) for each in data if each != anchor]
    arrays = inputs | graph.constants
    case, names = builder.with_inputs([Fresh(graph.types[n].dtype, arrays[n]) for n in fresh])
    renames = {str(anchor): name, **dict(zip(fresh, names, strict=True))}
    static = [each for each in graph.constants if each not in renames]
    for letter, group in (("c", static), ("v", graph.nodes[0].outputs)):
        renames |= {old: builder.name(letter, case.graph, at) for at, old in enumerate(group)}
    graph = graph.renamed(renames)
    whole = replace(
        case.graph,
        constants=case.graph.constants | {renames[n]: arrays[n] for n in static},
        types={**graph.types, **case.graph.types},
    )
    return builder.add_node(Case(whole, case.inputs), graph.nodes[0])


def add_input(builder: ProgramBuilder, random: Random, dtype: DType | None = None) -> str:
    """Add an input for a later call to read, and return its name."""
    ranks = builder.settings.ranks or (1, 1, 2, 2, 2, 3, 4)
    shape = tuple(random.choice(redraw.SIZES) for _ in range(random.choice(ranks)))
    while math.prod(shape) > min(_LARGEST_INPUT, builder.settings.max_size):
        shape = tuple((size + 1) // 2 for size in shape)
    tensor = TensorType(dtype or draw_dtype(random, builder.settings.dtypes), shape)
    builder.case, (name,) = builder.with_inputs([random_tensor(random, tensor)])
    return name
