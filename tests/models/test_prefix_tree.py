"""Prefix sharing in CLIP's text tower, against open_clip's transformer on padded batches."""

import open_clip
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from icfg.models import prefix_tree
from icfg.models.config import OpenClipModel

WORDS = ["a", "red", "flower", "!", "&lt;end_of_text&gt;", "very " * 40]
CAPTIONS = st.lists(st.lists(st.sampled_from(WORDS), max_size=6).map(" ".join), min_size=1, max_size=40)


@pytest.fixture(scope="module")
def encoder(tiny_encoders):
    return OpenClipModel(tiny_encoders["clip"]).load_text_tower()


@pytest.fixture(scope="module")
def reference_model(tiny_encoders):
    return open_clip.create_model(f"local-dir:{tiny_encoders['clip']}").eval().requires_grad_(False)


@given(captions=CAPTIONS, length=st.integers(2, 77), node_count=st.sampled_from([1, 20, 1024]))
def test_shared_prefixes_match_open_clip(encoder, reference_model, captions, length, node_count):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefix_tree, "TREE_NODE_COUNT", node_count)
        embeddings, states = encoder.embed_with_states(captions, length)
    model = reference_model
    torch.testing.assert_close(embeddings, model.encode_text(encoder.token_batch(captions, 77), normalize=True))
    inputs = model.token_embedding(encoder.token_batch(captions, length)) + model.positional_embedding[:length]
    expected = model.ln_final(model.transformer(inputs, attn_mask=model.attn_mask[:length, :length]))
    torch.testing.assert_close(states, expected)


@given(captions=CAPTIONS, length=st.integers(2, 77))
def test_embedding_bits_do_not_depend_on_length(encoder, captions, length):
    assert torch.equal(encoder.embed_with_states(captions, length)[0], encoder.embed(captions))


def test_each_distinct_prefix_is_computed_once(encoder):
    row_counts = []
    with encoder.tower.ln_final.register_forward_hook(lambda module, inputs, output: row_counts.append(len(output))):
        encoder.embed_with_states(["a red flower", "a red bus", "a red flower", "a"], length=4)
    # For r: start, a, red, flower, end, bus, end, and the end of "a". At length 4: "a red end", and one padding token.
    assert row_counts == [8, 2]


def test_forward_bits_do_not_depend_on_batch(encoder, tiny_encoders):
    tokens = encoder.token_batch(["a red flower", "a red bus", "two dogs"], 16)
    fresh_encoder = OpenClipModel(tiny_encoders["clip"]).load_text_tower()
    assert torch.equal(encoder(tokens)[1:2], fresh_encoder(tokens[1:2]))
