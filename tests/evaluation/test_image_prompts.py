"""The prompts of a directory of images: GenEval's layout, prompt lists, and tables with other suffixes."""

import json

import pytest
from image_scoring import score_images, write_images

from icfg.evaluation.image_folder import open_image_folder
from icfg.runtime.errors import UserError

PROMPTS = [f"a red circle, number {index}" for index in range(12)]
LINES = "".join(f"{prompt}\n" for prompt in PROMPTS)
NAMES = [f"{index}.png" for index in range(12)]


def open_with_captions(tmp_path, names, text, file_name="prompts.txt"):
    (tmp_path / file_name).write_text(text)
    return open_image_folder(write_images(tmp_path / "samples", names), tmp_path / file_name)


def get_prompts(images):
    assert images.prompts_error is None
    return {item.name: item.captions[0] for item in images.items if item.captions}


def test_geneval_metadata_gives_prompts(tmp_path):
    expected = {f"{index:05d}/samples/{sample:05d}.png": PROMPTS[index] for index in range(3) for sample in range(4)}
    write_images(tmp_path / "samples", list(expected))
    records = [{"tag": "colors", "include": [{"class": "circle"}], "prompt": prompt} for prompt in PROMPTS[:3]]
    for index, record in enumerate(records):
        (tmp_path / f"samples/{index:05d}/metadata.jsonl").write_text(json.dumps(record))
    assert get_prompts(open_image_folder(tmp_path / "samples")) == expected
    (tmp_path / "evaluation_metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert get_prompts(open_image_folder(tmp_path / "samples", tmp_path / "evaluation_metadata.jsonl")) == expected


@pytest.mark.parametrize("pattern", ["{}.png", "v2/img_{:05d}.jpg", "{0}_text {0}.png", "seed7_{}.png"])
@pytest.mark.parametrize("first_number", [0, 1])
def test_list_matches_image_numbers(tmp_path, pattern, first_number):
    names = [pattern.format(first_number + index) for index in range(12)]
    assert get_prompts(open_with_captions(tmp_path, names, LINES)) == dict(zip(names, PROMPTS, strict=True))


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("prompts.json", json.dumps(PROMPTS)),
        ("prompts.tsv", "Prompt\tCategory\n" + LINES.replace("\n", "\tshapes\n")),
        ("prompts.txt", "prompt\n" + LINES),
        ("prompts.txt", "file_name|text\n" + "".join(f"{index}.png|{PROMPTS[index]}\n" for index in range(11, -1, -1))),
    ],
)
def test_prompt_file_formats(tmp_path, file_name, text):
    assert get_prompts(open_with_captions(tmp_path, NAMES, text, file_name)) == dict(zip(NAMES, PROMPTS, strict=True))


def test_missing_image_does_not_shift_prompts(tmp_path, capsys):
    prompts = get_prompts(open_with_captions(tmp_path, NAMES[:3] + NAMES[4:], LINES))
    assert prompts["4.png"] == PROMPTS[4] and "1 prompts of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "text", "message"),
    [
        (NAMES[1:], LINES, "numbered 0 to 11 or 1 to 12; got 1 to 11"),
        (NAMES, "My prompts\n" + LINES, "numbered 0 to 12 or 1 to 13; got 0 to 11"),
        (["cat.png", "dog.png"], "a dog\na cat", "cat.png has no number"),
        (["cats/0.png", "cats/1.png", "dogs/0.png", "dogs/1.png"], "a\nb", "is ambiguous"),
        (["0_0.png", "0_1.png", "1_0.png", "1_1.png"], "a\nb", "is ambiguous"),
        (NAMES[:2], "id,prompt\n1,a\n0,b", "column 'id' may identify the images"),
        (NAMES[:2], "output,prompt\n1.png,a\n0.png,b", "column 'output' may identify the images"),
        (NAMES[:2], "1.png,a\n0.png,b", "header row with the columns file_name and prompt"),
        (NAMES[:2], "1. a\n2. b", "header row with the columns file_name and prompt"),
        (
            NAMES[:2],
            "file_name,prompt\nx.png,a\ny.png,b",
            "lists names such as x.png, and the images have names such as 0",
        ),
        (NAMES[:2], "file_name,prompt\n0.jpg,a\n0.jpeg,b", "lists both 0.jpeg and 0.jpg for 0.png"),
    ],
)
def test_ambiguous_prompts_are_refused(tmp_path, names, text, message):
    images = open_with_captions(tmp_path, names, text)
    assert message in images.prompts_error and not any(item.captions for item in images.items)


@pytest.mark.parametrize("directory", ["", "images/"])
def test_table_suffix_may_differ(tmp_path, capsys, directory):
    names = [f"{directory}{name}" for name in ("a.b.png", "c.png", "d.png")]
    text = "file_name,prompt\na.b.jpg,first\nc.PNG,second\nd.png,third\n"
    expected = dict(zip(names, ["first", "second", "third"], strict=True))
    assert get_prompts(open_with_captions(tmp_path, names, text, "table.csv")) == expected
    (tmp_path / "table.csv").rename(tmp_path / "samples/metadata.csv")
    assert get_prompts(open_image_folder(tmp_path / "samples")) == expected and not capsys.readouterr().err


def test_unusable_prompt_warning_names_cause(tmp_path, capsys):
    images = open_with_captions(tmp_path, NAMES[:2], "file_name,prompt\n0.jpg,\x1b[31ma\n1.jpg,b", "table.csv")
    assert get_prompts(images) == {"1.png": "b"} and "holds control characters" in capsys.readouterr().err


def test_prompt_error_affects_only_prompt_metrics(data, tmp_path):
    directory = write_images(tmp_path / "samples", NAMES)
    expected = score_images(directory, "--data.path", data)
    (directory / "metadata.jsonl").write_text("{broken")
    assert score_images(directory, "--data.path", data) == expected
    with pytest.raises(UserError, match=r"metadata\.jsonl, line 1.* is not valid JSON.* needed only by accuracy"):
        score_images(directory, "--data.path", data, "--evaluation.metrics", "[fd_pixels,accuracy]")
