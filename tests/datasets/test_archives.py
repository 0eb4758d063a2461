"""No shard or archive is dropped in silence."""

import gzip
import io
import re
import subprocess
import tarfile

import pytest

from icfg.datasets.sources import open_source
from icfg.runtime.errors import UserError

from .listings import items, pairs, tarred, write

SHARD = {"0.tar": tarred(pairs("a", "b"))}


@pytest.mark.parametrize("shards", [["1.tar.gz"], ["it's 1.tgz"], ["1.tar.gz", "more/2.tar.gz"]])
def test_compressed_shards_are_refused_with_a_command_that_mends_them(tmp_path, shards):
    write(tmp_path, SHARD | {name: gzip.compress(tarred(pairs(name))) for name in shards})
    with pytest.raises(UserError, match=f"{re.escape(shards[0])} is compressed") as refusal:
        open_source(tmp_path)
    subprocess.run(str(refusal.value).split("`")[1], shell=True, check=True)
    assert len(items(open_source(tmp_path))) == 2 + len(shards)


@pytest.mark.parametrize(("name", "tool"), [("1.tar.bz2", "bunzip2"), ("1.TXZ", "unxz"), ("1.tar.zst", "unzstd")])
def test_a_compressed_shard_alone_is_refused_too(tmp_path, name, tool):
    for source in (write(tmp_path, {name: ""}), tmp_path / name):
        with pytest.raises(UserError, match=f"{name} is compressed.* run `{tool} "):
            open_source(source)


@pytest.mark.parametrize(
    ("files", "name"),
    [
        *[(SHARD, name) for name in ("0.tar.gz", "1.zip", "1.7z", "1.tar.part", "1.parquet", "1.tfrecord")],
        (pairs("a", "b"), "backup.tgz"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_archives_are_named(tmp_path, files, name):
    source = open_source(write(tmp_path, files | {name: ""}))
    assert len(items(source)) == 2
    assert source.report.warnings == [f"these archives are not read, so no image in them is used: {name}"]


@pytest.mark.parametrize("files", [SHARD, pairs("0/a", "0/b")], ids=["tar", "files"])
def test_img2datasets_own_tables_need_no_warning(tmp_path, files):
    assert open_source(write(tmp_path, files | {"0.parquet": "", "0_stats.json": "{}"})).report.warnings == []


def test_a_folder_of_archives_alone_names_one(tmp_path):
    with pytest.raises(UserError, match=r"no captioned images.* photos\.7z is an archive .* unpack it"):
        open_source(write(tmp_path, {"photos.7z": ""}))


def test_a_shard_without_samples_and_links_in_a_shard_are_named(tmp_path):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        link = tarfile.TarInfo("c.jpg")
        link.type, link.linkname = tarfile.LNKTYPE, "a.jpg"
        archive.addfile(link)
    source = open_source(write(tmp_path, SHARD | {"1.tar": tarred({"inner.tar": ""}), "2.tar": buffer.getvalue()}))
    assert source.skipped == {
        "1.tar": "the shard holds no images or captions",
        "2.tar/c.jpg": "the image file is missing",
    }


def test_tar_files_joined_end_to_end_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"0\.tar is several tar files"):
        open_source(write(tmp_path, {"0.tar": SHARD["0.tar"] + tarred(pairs("c"))}))
