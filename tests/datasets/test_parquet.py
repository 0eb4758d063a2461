"""Hugging Face data sets in Parquet, from a folder and from the hub."""

import hashlib
import json
import random
import re
import socket
import tracemalloc
from pathlib import Path
from unittest import mock

import pyarrow
import pytest
from huggingface_hub import close_session

from icfg.datasets.prefetch import prefetch
from icfg.datasets.sources import open_source, parquet_cells
from icfg.datasets.sources.columns import Columns
from icfg.datasets.sources.items import read_in_order
from icfg.runtime.errors import UserError

from .listings import by_image, items, parquet, write


def shard(*images, **options):
    """Each image's caption is its own bytes."""
    cells = [{"bytes": image.encode(), "path": "same.jpg"} for image in images]
    return parquet({"image": cells, "text": list(images), "label": [0] * len(images)}, **options)


def card(*configs):
    return f"---\n{json.dumps({'configs': configs})}\n---\n# A data set"


def splits(source):
    return {split: [item.read().decode() for item in listed] for split, listed in source.splits.items()}


SHARDS = {
    "data/train-00000-of-00002-566cc9b19d7203f8.parquet": shard("a", "b", row_group_size=1),
    "data/train-00001-of-00002-566cc9b19d7203f8.parquet": shard("c", "v"),
    "data/validation-00000-of-00001.parquet": shard("v"),
    "data/test-00000-of-00001.parquet": shard("t"),
}


def test_file_names_give_the_splits_and_a_copy_is_not_trained_on(tmp_path):
    source = open_source(write(tmp_path, SHARDS))
    assert splits(source) == {"train": ["a", "b", "c"], "val": ["v"]} and source.report.warnings == []
    assert all(captions == (image,) for image, captions in by_image(source).items())
    assert source.report.layout == "Parquet files with images, columns image and text"


def test_a_missing_shard_is_named(tmp_path):
    write(tmp_path, {name: content for name, content in SHARDS.items() if "00001-of-00002" not in name})
    assert open_source(tmp_path).report.warnings == ["data/train has only 1 of its 2 Parquet files"]


def test_one_file_with_a_row_for_each_caption_and_a_split_column(tmp_path):
    columns = {"jpg": [b"A", b"B", b"A"], "caption": ["one", "two", "three"], "split": ["train", "val", "train"]}
    source = open_source(write(tmp_path, {"all.parquet": parquet(columns)}) / "all.parquet")
    assert by_image(source) == {"A": ("one", "three"), "B": ("two",)} and splits(source)["val"] == ["B"]


def test_rows_without_an_image_are_skipped_but_failed_downloads_are_not_counted(tmp_path):
    status = ["success", "failed_to_download", "success", "success"]
    columns = {"jpg": [b"A", None, None, b"B"], "caption": list("abcd"), "status": status}
    source = open_source(write(tmp_path, {"0.parquet": parquet(columns)}))
    assert by_image(source) == {"A": ("a",), "B": ("d",)}
    assert source.skipped == {"0.parquet/000000003": "its cell in the column jpg holds no bytes"}


@pytest.mark.parametrize(
    "cell", [b"a cat", {"caption": "a cat", "id": 1}, [{"raw": "a cat", "tokens": ["a"]}]], ids=str
)
def test_captions_may_be_bytes_or_records_and_a_test_split_needs_none(tmp_path, cell):
    write(tmp_path, {"train.parquet": parquet({"jpg": [b"A", b"B"], "txt": [cell] * 2})})
    write(tmp_path, {"test.parquet": parquet({"jpg": [b"T"]})})
    assert by_image(open_source(tmp_path)) == {"A": ("a cat",), "B": ("a cat",)}


def test_unusual_columns_are_asked_for(tmp_path):
    columns = {"before": [b"A", b"B"], "after": [b"C", b"D"], "label": [1, 2], "edit": [["c", "cc"], ["d"]]}
    write(tmp_path, {"0.parquet": parquet(columns)})
    for image, caption, question in [
        (None, None, "before, after; use --data.image_column"),
        ("after", None, "'label', 'edit'; name one with --data.caption_column"),
        ("after", "label", "row 1: the column label holds 1, which is not a string"),
    ]:
        with pytest.raises(UserError, match=question):
            open_source(tmp_path, columns=Columns.named(image, caption))
    assert by_image(open_source(tmp_path, columns=Columns.named("after", "edit"))) == {"C": ("c", "cc"), "D": ("d",)}


@pytest.mark.parametrize(
    ("content", "message"),
    [(shard("z")[:-20], "not a whole Parquet file"), ("version https://git-lfs.github.com/spec/v1", "git lfs pull")],
    ids=["cut", "pointer"],
)
def test_a_file_that_was_not_downloaded_stops_the_listing(tmp_path, content, message):
    with pytest.raises(UserError, match=rf"data/train-9\.parquet .*{message}"):
        open_source(write(tmp_path, SHARDS | {"data/train-9.parquet": content}))


def test_a_file_that_changes_after_listing_fails_on_reading(tmp_path):
    source = open_source(write(tmp_path, {"0.parquet": shard("a", "b")}))
    write(tmp_path, {"0.parquet": shard("c", "d", "e")})
    with pytest.raises(UserError, match="changed since it was listed"):
        items(source)[0].read()


SUBSETS = {"small/0.parquet": shard("a", "b"), "large/x.parquet": shard("A"), "large/y.parquet": shard("B")}
SMALL = {"config_name": "small", "data_files": "small/*"}
LARGE = {
    "config_name": "large",
    "data_files": [{"split": "train", "path": "large/x*"}, {"split": "dev", "path": "large/y*"}],
}


def test_subsets_are_never_mixed(tmp_path):
    with pytest.raises(UserError, match=r"are 'small', 'large'; choose one with --data.parquet_subset"):
        open_source(write(tmp_path, SUBSETS | {"README.md": card(SMALL, LARGE)}))
    assert splits(open_source(tmp_path, subset="large")) == {"train": ["A"], "val": ["B"]}
    source = open_source(write(tmp_path, {"README.md": card(SMALL, LARGE | {"default": True})}))
    assert splits(source) == {"train": ["A"], "val": ["B"]}


def test_any_order_of_reading_gives_each_row_its_own_image(tmp_path):
    write(tmp_path, {"0.parquet": shard(*(f"image {number}" for number in range(700)), row_group_size=300)})
    listed = items(open_source(tmp_path))
    random.Random(0).shuffle(listed)
    assert all(prefetch(lambda item: item.read().decode() == item.captions[0], listed, 8, ahead=16))


def test_one_large_row_group_is_read_once_and_is_never_held(tmp_path, monkeypatch):
    rng, count, size = random.Random(0), 2000, 20_000
    columns = {"image": [rng.randbytes(size) for _ in range(count)], "text": ["a"] * count}
    write(tmp_path, {"0.parquet": parquet(columns, write_batch_size=16)})
    listed, openings = items(open_source(tmp_path)), mock.Mock(wraps=parquet_cells.ParquetTable)
    monkeypatch.setattr(parquet_cells, "ParquetTable", openings)
    tracemalloc.start()
    open_source(tmp_path)
    sizes = prefetch(lambda item: len(item.read()), read_in_order(listed), threads=16, ahead=32)
    held = [pyarrow.total_allocated_bytes() for found in sizes if found == size]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (len(held), openings.call_count) == (count, 1) and peak + max(held) < count * size / 3


@pytest.fixture
def published(hub, server, tmp_path, monkeypatch):
    """The files of the data set `owner/name` on a local hub."""
    folder = tmp_path / "published"
    hub.models["datasets/owner/name"], serve_file = folder, server.answer

    def answer(path):
        if not path.startswith("/api/datasets/owner/name"):
            return serve_file(path)
        files = [str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()]
        sizes = [{"type": "file", "path": name, "size": (folder / name).stat().st_size} for name in files]
        tree = [entry | {"oid": hashlib.sha1(entry["path"].encode()).hexdigest()} for entry in sizes]
        return 200, {}, json.dumps(tree if "/tree/" in path else {"id": "owner/name", "sha": "a" * 40}).encode()

    server.answer = answer
    monkeypatch.chdir(tmp_path)
    return folder


def test_a_hub_name_is_downloaded_and_then_serves_offline(published, hub, monkeypatch):
    write(published, SHARDS | {"video.mp4": ""})
    assert splits(open_source(Path("owner/name"))) == {"train": ["a", "b", "c"], "val": ["v"]}
    assert not any("video" in path for path in hub.requests)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert splits(open_source(Path("owner/name")))["val"] == ["v"]


def test_only_the_chosen_subset_is_downloaded(published, hub):
    write(published, SUBSETS | {"README.md": card(SMALL, LARGE)})
    with pytest.raises(UserError, match="the subsets in"):
        open_source(Path("owner/name"))
    assert list(by_image(open_source(Path("owner/name"), subset="small"))) == ["a", "b"]
    assert not any("large" in path for path in hub.requests)


def test_a_wrong_name_is_explained_and_a_mistyped_path_asks_no_server(published, hub):
    write(published, {"train/1.jpg": ""})
    with pytest.raises(UserError, match=r"does not exist\. A source is"):
        open_source(Path("published/typo"))
    assert hub.requests == []
    with pytest.raises(UserError, match="shows no data set of that name"):
        open_source(Path("owner/typo"))
    with pytest.raises(UserError, match="no Parquet files on the hub; run `hf download owner/name"):
        open_source(Path("owner/name"))


@pytest.fixture(params=["refusing_proxy", "no_response"])
def enable_firewall(request, server, monkeypatch):
    """Return a function after which a proxy refuses all requests, or the hub never answers."""
    with socket.create_server(("127.0.0.1", 0)) as silent_socket:

        def enable():
            if request.param == "refusing_proxy":
                server.answer = lambda path: (403, {}, b"")
                endpoint = server.url.replace("http:", "https:")
                for name, value in {"https_proxy": server.url, "no_proxy": "", "NO_PROXY": ""}.items():
                    monkeypatch.setenv(name, value)
            else:
                endpoint = f"http://127.0.0.1:{silent_socket.getsockname()[1]}"
            monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", endpoint)
            monkeypatch.setattr("icfg.datasets.sources.hub.TIMEOUT_SECONDS", 0.3)
            close_session()

        yield enable


def test_cached_dataset_opens_behind_firewall(published, enable_firewall, capsys):
    write(published, SHARDS)
    expected = splits(open_source(Path("owner/name")))
    enable_firewall()
    assert splits(open_source(Path("owner/name"))) == expected
    assert re.search(r"cached revision of owner/name: .*(ProxyError|Timeout)", capsys.readouterr().err)
    with pytest.raises(UserError, match=r"owner/other .* could not be downloaded .*(ProxyError|Timeout)"):
        open_source(Path("owner/other"))


def test_partly_cached_dataset_is_refused_behind_firewall(published, enable_firewall, tmp_path):
    write(published, SHARDS)
    open_source(Path("owner/name"))
    min(tmp_path.glob("hub-cache/**/*.parquet")).unlink()
    enable_firewall()
    with pytest.raises(UserError, match="is not completely cached"):
        open_source(Path("owner/name"))
