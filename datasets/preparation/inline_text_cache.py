"""Writing the text cache together with the shards, from the pass of the text tower that also gives r."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from icfg.datasets.arrays import TEXT_STATES, format_text_states_name, get_array_path
from icfg.datasets.preparation.arrays import open_array_writer
from icfg.datasets.preparation.encoding import EmbedCaptions
from icfg.datasets.preparation.sharding import Receipt, Shard


@dataclass(frozen=True)
class InlineTextCache:
    """The text cache of the shards' own CLIP, at `tokens` tokens.

    `embed_with_states(captions, tokens)` returns the embeddings and the states. They must equal, bit for bit, those of
    `ShardEncoder.embed_captions` and of `write_text_states`, which a rerun uses to replace a missing file.
    """

    tokens: int
    embed_with_states: Callable[[list[str], int], tuple[Tensor, Tensor]]

    def write_with_shard(self, shard: Shard, plan: str, write_shard: Callable[[EmbedCaptions], Receipt]) -> Receipt:
        """Call `write_shard`, and store the states of the captions that it embeds. `plan` is the manifest's."""
        path = get_array_path(shard.path, format_text_states_name(self.tokens))
        with open_array_writer(path, TEXT_STATES, plan, fingerprint=None) as writer:

            def embed_captions(captions: list[str]) -> Tensor:
                embeddings, states = self.embed_with_states(captions, self.tokens)
                writer.append_arrays(states)
                return embeddings

            receipt = write_shard(embed_captions)
            writer.counts = [len(item.captions) for item in shard.items if item.name not in receipt.skipped]
        return receipt
