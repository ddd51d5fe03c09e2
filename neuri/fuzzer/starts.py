"""Choosing what a batch's tests are made from, besides growing them from nothing."""

import pickle
from collections.abc import Collection, Sequence
from random import Random

from neuri.fuzzer.case_sources import Starts
from neuri.generators.model_blocks import Block
from neuri.generators.motifs.interpreter import size_of
from neuri.generators.motifs.layers import LAYERS
from neuri.generators.motifs.library import MOTIFS
from neuri.generators.settings import Settings
from neuri.report.summary import BackendCounts

# Unless the user limits a graph's nodes, a whole layer or a block of a model may have so many.
LARGEST_BLOCK = 64
# So many graphs to mutate go with each batch.
PARENTS = 8
# The share of the tests that are mutants: as usual, with a user's model, and with an aim.
_MUTANT_SHARE, _MODEL_MUTANT_SHARE, _AIMED_MUTANT_SHARE = 0.5, 0.6, 0.9
# The share of the rest that begin with a layer, or with a motif that is named after an aimed pass.
_LAYER_SHARE, _AIMED_MOTIF_SHARE = 0.02, 0.7
# While an aimed pass fires in under this share of the tests, mutants stay closer to their parents.
_WANTED_SHARE = 0.4
# Reducing a layer takes half a minute, so layers wait for so many of the back end's CPU seconds.
_LAYERS_AFTER = 60.0


def motifs_for(passes: Collection[str]) -> frozenset[str]:
    return frozenset(motif.name for motif in (*LAYERS, *MOTIFS) if motif.is_for(passes))


class StartChooser:
    def __init__(
        self, generator: Settings, may_resize: bool, aimed: Collection[str], blocks: Sequence[Block]
    ) -> None:
        self._most_nodes = LARGEST_BLOCK if may_resize else generator.max_nodes
        offered = (*LAYERS, *MOTIFS) if generator.motifs else ()
        fitting = [motif for motif in offered if size_of(motif.text) <= self._most_nodes]
        self._aimed = aimed
        self._named = tuple(motif for motif in fitting if motif.is_for(aimed))
        self._layers = tuple(motif for motif in fitting if motif.is_large)
        self._blocks = [pickle.dumps(block.case) for block in blocks]

    def starts(self, random: Random, kept: tuple[bytes, ...], counts: BackendCounts) -> Starts:
        """`kept` has the graphs that were drawn from the corpus."""
        is_on_target = self._aimed and kept
        cpu_seconds = sum(counts.cpu_seconds.values())
        hits = sum(counts.passes[name] for name in self._aimed)
        share = _MODEL_MUTANT_SHARE if self._blocks else _MUTANT_SHARE
        blocks = (
            random.choices(self._blocks, k=PARENTS) if self._blocks and not is_on_target else []
        )
        layers = self._layers if self._aimed or cpu_seconds >= _LAYERS_AFTER else ()
        return Starts(
            (*kept, *blocks),
            _AIMED_MUTANT_SHARE if is_on_target else share,
            self._named or layers,
            _AIMED_MOTIF_SHARE if self._named else _LAYER_SHARE,
            self._most_nodes,
            is_gentle=bool(self._aimed) and hits < _WANTED_SHARE * counts.sampled,
        )
