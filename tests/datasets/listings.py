"""Sources for the tests of listing. Listing decodes nothing, so each stand-in image is a few telling bytes."""

import io
import json
import tarfile
import zipfile

import pyarrow.parquet


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return root


def items(source):
    return sorted(source.splits["train"] + source.splits["val"], key=lambda item: item.name)


def captions(source):
    return {item.name: item.captions for item in items(source)}


def names(source):
    return {split: [item.name for item in listed] for split, listed in source.splits.items()}


def contents(source):
    return {split: [(i.name, i.captions, i.size, i.read()) for i in listed] for split, listed in source.splits.items()}


def pairs(*stems):
    return {f"{stem}{suffix}": stem for stem in stems for suffix in (".jpg", ".txt")}


def zipped(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member, data = tarfile.TarInfo(name), content if isinstance(content, bytes) else content.encode()
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def parquet(columns, **options):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, **options)
    return buffer.getvalue()


def by_image(source):
    """The captions of each image, by the image's bytes."""
    return {item.read().decode(): item.captions for item in items(source)}


def sample(key, image, caption, url=None):
    return {f"{key}.jpg": image, f"{key}.txt": caption, f"{key}.json": json.dumps({"key": key, "url": url})}


def coco(year=2014, train=(10, 9, 200), val=(7, 3)):
    files = {}
    for split, ids in ((f"train{year}", train), (f"val{year}", val)):
        files[f"annotations/captions_{split}.json"] = json.dumps(
            {
                "images": [{"id": i, "file_name": f"{i}.jpg"} for i in ids],
                "annotations": [{"image_id": i, "caption": text} for text in (" Z\n z ", "A", "A") for i in ids],
            }
        )
        files |= {f"{split}/{i}.jpg": f"image {i}" for i in ids}
    return files


def pack(files, *folders):
    """Replace the folders with the official zip files."""
    for folder in folders:
        inside = {name: content for name, content in files.items() if name.startswith(f"{folder}/")}
        files = {name: content for name, content in files.items() if name not in inside}
        files["annotations_trainval2014.zip" if folder == "annotations" else f"{folder}.zip"] = zipped(inside)
    return files
