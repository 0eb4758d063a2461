"""Runs the causal text tower on a CPU so that token sequences with a common prefix share that prefix's computation.

The state of a token depends only on the tokens up to it. So each distinct prefix is one node of a tree, and the linear
layers, which are nearly all of the cost, run once for each node and never on batch padding.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from icfg.models.text_tower import TextTower, apply_causal_attention

TREE_NODE_COUNT = 1024  # A tree of this size gives efficient matrix products, and activations that fit a CPU's cache.
ATTENTION_BATCH_SIZE = 8  # Sequences of similar length in one attention call.

TokenSequence = tuple[int, ...]


class PrefixTree:
    """Keeps the queries, keys, values and final state of every prefix that it has encoded."""

    def __init__(self, tower: TextTower) -> None:
        self._tower = tower
        self._nodes: dict[tuple[int, int], int] = {}  # Maps (parent index, token) to a node index. The root is -1.
        self._layer_qkv: list[Tensor] = []  # For each layer, (nodes, 3 × width).
        self._states = torch.empty(0)  # (nodes, width)

    def encode_sequences(self, sequences: Sequence[TokenSequence]) -> list[Tensor]:
        """Return the states of each sequence, (length, width). Only prefixes that the tree lacks are computed.

        The states equal those of `tower(sequence)` up to float32 rounding.
        """
        first_new_node = len(self._nodes)
        paths, tokens, positions = [], [], []
        for sequence in sequences:
            path, node = [], -1
            for position, token in enumerate(sequence):
                if (node, token) not in self._nodes:
                    self._nodes[node, token] = len(self._nodes)
                    tokens.append(token)
                    positions.append(position)
                node = self._nodes[node, token]
                path.append(node)
            paths.append(path)
        if tokens:
            self._compute_nodes(tokens, positions, list(_build_attention_batches(paths, first_new_node)))
        return [self._states[path] for path in paths]

    def _compute_nodes(self, tokens: list[int], positions: list[int], batches: list[tuple[Tensor, ...]]) -> None:
        """Run the tower on the new nodes, and append the results to those of the earlier nodes."""
        layer_qkv: list[Tensor] = []

        def apply_tree_attention(qkv: Tensor, heads: int) -> Tensor:
            output = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
            if self._layer_qkv:
                qkv = torch.cat([self._layer_qkv[len(layer_qkv)], qkv])
            layer_qkv.append(qkv)
            for paths, output_rows, offsets in batches:
                batch = qkv.index_select(0, paths.flatten()).unflatten(0, paths.shape)
                output[output_rows] = apply_causal_attention(batch, heads).flatten(0, 1)[offsets]
            return output

        states = self._tower.compute_states(torch.tensor(tokens), torch.tensor(positions), apply_tree_attention)
        self._layer_qkv, self._states = layer_qkv, torch.cat([self._states, states])


def _build_attention_batches(paths: list[list[int]], first_new_node: int) -> Iterator[tuple[Tensor, ...]]:
    """Yield padded paths, (batch, length), their new nodes, and the offset of each such node in the flattened paths.

    New nodes are counted from `first_new_node`. Each has one offset, because an indexed assignment with duplicate
    indices is not deterministic.
    """
    paths = sorted((path for path in paths if path and path[-1] >= first_new_node), key=len)
    for start in range(0, len(paths), ATTENTION_BATCH_SIZE):
        batch = paths[start : start + ATTENTION_BATCH_SIZE]
        length = len(batch[-1])
        padded = [path + [0] * (length - len(path)) for path in batch]  # The causal mask hides the padding.
        offsets = {
            node - first_new_node: row * length + column
            for row, path in enumerate(batch)
            for column, node in enumerate(path)
            if node >= first_new_node
        }
        yield torch.tensor(padded), torch.tensor(list(offsets)), torch.tensor(list(offsets.values()))


def partition_by_prefix(sequences: Iterable[TokenSequence]) -> Iterator[list[TokenSequence]]:
    """Split the distinct sequences into sorted lists, each with about `TREE_NODE_COUNT` distinct prefixes."""
    part: list[TokenSequence] = []
    prefixes: set[TokenSequence] = set()
    for sequence in sorted(set(sequences)):
        prefixes.update(sequence[: position + 1] for position in range(len(sequence)))
        part.append(sequence)
        if len(prefixes) >= TREE_NODE_COUNT:
            yield part
            part, prefixes = [], set()
    if part:
        yield part
