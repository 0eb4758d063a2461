"""A plugin that gives its process the negative lookup cache of an NFS client, with entries that never expire.

As in Linux's fs/nfs/dir.c, a cached failure is dropped when the process opens the parent directory or creates the file.
"""

import errno
import io
import os
from pathlib import Path

missing_paths: set[Path] = set()


def intercept(module, name, get_created_path=lambda *arguments: None):
    original = getattr(module, name)

    def call(*arguments, **options):
        if not arguments or not isinstance(arguments[0], str | Path) or options.get("dir_fd"):
            return original(*arguments, **options)
        path = Path(arguments[0]).absolute()
        if created_path := get_created_path(*arguments):
            missing_paths.discard(Path(created_path).absolute())
        if not missing_paths.isdisjoint([path, *path.parents]):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory (cached)", str(path))
        try:
            result = original(*arguments, **options)
        except FileNotFoundError:
            absent = [each for each in (path, *path.parents) if not os.access(each, os.F_OK)]
            missing_paths.update(absent[-1:])  # The lookup fails at the first missing component.
            raise
        if name != "stat":
            missing_paths.difference_update([each for each in missing_paths.copy() if each.parent == path])
        return result

    setattr(module, name, call)


for function_name in ("stat", "scandir", "listdir", "open"):
    intercept(os, function_name)
intercept(os, "mkdir", lambda path, *_: path)
intercept(os, "rename", lambda source, target: target)
intercept(os, "replace", lambda source, target: target)
intercept(io, "open", lambda path, mode="r", *_: None if "r" in mode else path)
