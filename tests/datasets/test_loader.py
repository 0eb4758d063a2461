from collections import Counter

import numpy as np
import pytest
import torch
import webdataset
from hypothesis import given
from hypothesis import strategies as st

from icfg.datasets import reader
from icfg.datasets.loader import Examples, part
from icfg.datasets.manifest import Dataset


@pytest.fixture(scope="module")
def examples(data):
    return Examples(Dataset(data).split("train"), seed=3)


def test_webdataset_reads_what_the_index_reads(data, monkeypatch):
    monkeypatch.setattr(reader, "OPEN_FILES", 1)
    urls = sorted(str(path) for path in data.glob("train-*.tar"))
    theirs = list(webdataset.WebDataset(urls, shardshuffle=False).decode())
    assert len(theirs) == 64 and len(urls) == 2
    for sample, record in zip(theirs, Dataset(data).split("train"), strict=True):
        np.testing.assert_array_equal(sample["moments.npy"], record.moments)
        assert sample["json"] == {key: value for key, value in vars(record).items() if key != "moments"}


def test_each_image_comes_once_an_epoch_in_a_new_order(examples):
    epochs = [[examples.draw(n)[0].name for n in range(start, start + 64)] for start in (0, 64)]
    assert len(set(epochs[0])) == 64 and sorted(epochs[0]) == sorted(epochs[1]) and epochs[0] != epochs[1]


@given(st.integers(0, 10**9), st.integers(4, 12), st.integers(1, 4))
def test_a_batch_is_the_same_however_many_processes_share_it(examples, start, size, processes):
    numbers = range(start, start + size)
    pieces = [examples.batch(part(numbers, rank, processes), 8) for rank in range(processes)]
    for whole, *parts in zip(examples.batch(numbers, 8), *pieces, strict=True):
        assert whole == {} if isinstance(whole, dict) else torch.equal(whole, torch.cat(parts))


def test_draws_have_their_distributions_and_r_belongs_to_the_drawn_caption(examples):
    batch = examples.batch(range(3000), 8)
    draws = [examples.draw(n) for n in range(3000)]
    assert batch.r.tolist() == [record.r[choice] for record, choice, _ in draws]
    assert [row[:2] for row in batch.text.tolist()] == [record.tokens[choice][:2] for record, choice, _ in draws]
    assert all(900 < count < 1100 for count in Counter(choice for _, choice, _ in draws).values())
    assert (batch.drop < 0.1).float().mean() == pytest.approx(0.1, abs=0.02)
    assert batch.time.mean() == pytest.approx(0.5, abs=0.02)
    assert batch.noise.std() == pytest.approx(1, abs=0.01)
    pairs = torch.stack([batch.drop, batch.time, batch.noise[:, 0, 0, 0, 0], batch.noise[:, 1, 0, 0, 0]])
    assert (pairs.corrcoef() - torch.eye(4)).abs().max() < 0.08
