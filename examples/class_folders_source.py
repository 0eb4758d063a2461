"""A source: a folder of images for each class, as in ImageNet. The caption is made from the folder's name.

    python tools/prepare.py --plugins examples/class_folders_source.py --config flowers --data.source class_folders \
        --data.template "a photo of a {}" --source /path/to/classes --out data/classes
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from icfg.datasets.sources import SOURCES, CaptionedImage, SourceReader
from icfg.runtime.errors import UserError


@SOURCES.register("class_folders")
@dataclass(frozen=True)
class ClassFolders(SourceReader):
    """Images in one folder for each class.

    Args:
        template: The caption, with {} in place of the class.
    """

    template: str = "a photo of a {}"

    def images(self, path: Path | None) -> Iterator[CaptionedImage]:
        if path is None:
            raise UserError("class_folders needs the folder of the classes, as --source PATH")
        for file in sorted(path.glob("*/*")):
            if file.suffix.lower() in (".jpg", ".jpeg", ".png"):
                caption = self.template.replace("{}", file.parent.name.replace("_", " "))
                yield CaptionedImage(f"{file.parent.name}/{file.name}", [caption], file)
