"""Compiled code is reused by a job with an empty Inductor cache directory, as after a requeue on another node."""

import os
import shutil

import pytest
import torch
from jobs import Job, command, flip_a_bit, smoke
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.compiler._cache import CacheArtifactManager

from icfg.runtime.compile_cache import SUFFIX, CompileCache, evict_oldest_archives


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ICFG_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def loaded_artifacts(monkeypatch):
    """Replace torch's serializer with a constant, and return the list of the artifacts that torch is asked to load."""
    loaded = []
    monkeypatch.setattr(torch.compiler, "save_cache_artifacts", lambda: (bytes(range(256)), None))
    monkeypatch.setattr(torch.compiler, "load_cache_artifacts", loaded.append)
    return loaded


def count_cache_hits_on_new_node(cache):
    torch.compiler.reset()
    counters.clear()
    with fresh_cache(), CacheArtifactManager.with_fresh_cache():
        cache.load()
        matrix = torch.arange(4.0).view(2, 2)
        assert torch.compile(lambda x: x @ x)(matrix).tolist() == [[2, 3], [6, 11]]
        cache.save()
    return counters["inductor"]["fxgraph_cache_hit"]


def test_each_requeue_reuses_compiled_graph(tmp_path):
    assert [count_cache_hits_on_new_node(CompileCache(tmp_path / "run", 0)) for _ in range(3)] == [0, 1, 1]


def test_resume_loads_archive_but_copied_run_does_not(data, tmp_path, loaded_artifacts):
    command(*smoke(tmp_path / "run", data, "--train.steps", 2, "--evaluation.every", 0))
    command("train", "--resume", shutil.copytree(tmp_path / "run", tmp_path / "copy"))
    assert loaded_artifacts == [] and not list((tmp_path / "run").rglob(f"*{SUFFIX}"))
    command("train", "--resume", tmp_path / "run")
    assert loaded_artifacts == [bytes(range(256))]


def test_each_rank_saves_own_archive(data, tmp_path, cache_directory):
    plugin = tmp_path / "plugin.py"
    plugin.write_text(
        "import os, torch\n"
        f"os.environ['ICFG_CACHE_DIR'] = {str(cache_directory)!r}\n"
        "torch.compiler.save_cache_artifacts = lambda: (b'code', None)\n"
    )
    flags = ("--train.steps", 2, "--evaluation.every", 0, "--plugins", plugin)
    Job(smoke(tmp_path / "run", data, *flags), tmp_path / "log", count=2).succeed()
    assert len(list(cache_directory.rglob(f"*{SUFFIX}"))) == 2


@pytest.mark.parametrize("fault", ["corrupt", "group_writable", "other_owner"])
def test_untrusted_archive_is_not_loaded(tmp_path, loaded_artifacts, monkeypatch, capsys, fault):
    cache = CompileCache(tmp_path, 0)
    cache.save()
    if fault == "corrupt":
        flip_a_bit(cache.path)
    elif fault == "group_writable":
        cache.path.chmod(0o660)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    cache.load()
    assert loaded_artifacts == [] and f"ignoring the compiled code in {cache.path}" in capsys.readouterr().err


def test_unwritable_cache_warns_once(tmp_path, cache_directory, loaded_artifacts, capsys):
    cache_directory.touch()
    cache = CompileCache(tmp_path, 0)
    for method in (cache.load, cache.save, cache.save):
        method()
    (warning,) = capsys.readouterr().err.splitlines()
    assert str(cache_directory) in warning and "ICFG_CACHE_DIR" in warning


def test_eviction_deletes_only_oldest_archives(tmp_path):
    names = ["notes.txt", f".d{SUFFIX}.partial", f"c{SUFFIX}", f"a{SUFFIX}", f"b{SUFFIX}"]
    for timestamp, name in enumerate(names):
        (tmp_path / name).write_bytes(bytes(10))
        os.utime(tmp_path / name, (timestamp, timestamp))
    evict_oldest_archives(tmp_path, max_bytes=25)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", f"a{SUFFIX}", f"b{SUFFIX}"}
