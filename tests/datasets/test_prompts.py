"""Files of prompts in the shapes of the public benchmarks, and as people save their own."""

import csv
import io
import json
import os

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jobs import command, rows

from icfg.datasets.prompts import read_prompts
from icfg.runtime.errors import UserError

from .listings import parquet, write

A, B = "a red ball", 'a cube, blue, that says "hi"'
QUOTED = '"a cube, blue, that says ""hi"""'


def lines(*records):
    return "\n".join(map(json.dumps, records))


FILES = {
    "plain.txt": f"\ufeff{A}\r\n\r\n {B}",
    "no suffix": f"{A}\n{B}\n",
    "parti.tsv": f"Prompt\tCategory\tChallenge\tNote\n{A}\tToys\tBasic\t\n{B}\tToys\tWriting\t\n",
    "stripped tabs.tsv": f"Prompt\tCategory\tNote\n{A}\tToys\n{QUOTED}\tToys\tnew\n",
    "parti.txt": f"Prompt\tCategory\n{A}\tToys\n{B}\tToys\n",
    "drawbench.csv": f"Prompts,Category\n{A},Colors\n{QUOTED},Text\n",
    "coco30k.csv": f'case_number,source,prompt,evaluation_seed\n0,coco,"{A}\n",7\n1,coco,{QUOTED},8\n',
    "pandas index.csv": f",caption\n0,{A}\n1,{QUOTED}\n",
    "one column.csv": f"prompt\n{A}\n{QUOTED}\n",
    "one typed column.csv": f"Prompt\n{A}\n{B}\n",
    "one column.txt": f"prompt\n{A}\n{B}\n",
    "negative.csv": f"negative_prompt,prompt_id,prompts\nugly,1,{A}\nugly,2,{QUOTED}\n",
    "excel.CSV": f"\ufeffsep=;\r\nPrompts;\r\n;\r\nid;Text\r\n1;{A}\r\n;\r\n2;{QUOTED}\r\n",
    "titled.csv": f"My list\n\nprompt\n{A}\n{QUOTED}\n",
    "python list.csv": f"id,captions\n1,\"['{A}', '{B.replace(chr(34), 2 * chr(34))}']\"\n",
    "geneval.jsonl": lines(*({"tag": "x", "include": [{"class": "ball"}], "prompt": each} for each in (A, B))),
    "strings.jsonl": lines(A, B),
    "one line.jsonl": lines({"include": [{"class": "ball"}], "prompt": [A, B]}),
    "lines.json": lines({"text": A}, {"text": B}),
    "json.txt": json.dumps([A, B], indent=1),
    "strings.json": json.dumps([A, B], indent=1),
    "records.json": json.dumps([{"id": 1, "caption": A}, {"id": 2, "caption": B}]),
    "wrapped.json": json.dumps({"version": 1, "data": [{"prompt": A}, {"prompt": B}]}, indent=1),
    "named list.json": json.dumps({"name": "mine", "prompts": [A, B]}),
    "spaced.txt": f"id, prompt\n1, {A}\n2, {QUOTED}",
    "pandas.json": json.dumps({"id": {"0": 5, "1": 6}, "prompt": {"0": A, "1": B}}),
    "mjhq.json": json.dumps({"f00": {"category": ["x"], "prompt": A}, "ba7": {"category": ["y"], "prompt": B}}),
    "by id.json": json.dumps({"1": A, "2": B}),
    "coco.json": json.dumps({"images": [{"id": 1}], "annotations": [{"caption": A}, {"caption": B}]}),
    "images.parquet": parquet({"image": [b"1", b"2"], "caption": [A, B]}, row_group_size=1),
    "list.parquet": parquet({"sentences": [[A, None, B]]}),
}


@pytest.mark.parametrize("name", FILES)
def test_every_shape_gives_the_same_prompts(tmp_path, name):
    assert read_prompts(write(tmp_path, {name: FILES[name]}) / name) == [A, B]


@pytest.mark.parametrize(
    "prompts",
    [
        ["text, logo", "a cat"],
        ["1girl,text,smile", "cat,dog,bird"],
        ["a very old terminal, prompt", "a, b"],
        ["text", "a cat"],
        ["[cat|dog] photo", "{a|b} c"],
        ['["Hi"] on a sign', "a\tb"],
    ],
    ids=range(6),
)
def test_prompts_that_only_resemble_a_table_stay_whole(tmp_path, prompts):
    write(tmp_path, {"p.txt": "\n".join(prompts)})
    assert read_prompts(tmp_path / "p.txt") == [" ".join(prompt.split()) for prompt in prompts]


def test_a_quote_in_an_unquoted_tsv_swallows_no_row(tmp_path):
    prompts = ['"KEEP OFF on a sign', "a cat", 'a nail of 5"', '"OPEN" in neon']
    write(tmp_path, {"p.tsv": "Prompt\tKind\n" + "".join(f"{prompt}\tx\n" for prompt in prompts)})
    assert read_prompts(tmp_path / "p.tsv") == prompts


@given(
    st.lists(st.text("ab ,;\t|\"'\n", max_size=10).map(lambda text: text + "z"), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([("prompt",), ("id", "prompt"), ("prompt", "id"), ("id", "prompt", "seed")]),
)
def test_what_a_csv_writer_writes_is_read_back(tmp_path_factory, prompts, separator, quoting, header):
    assume(header[1:] or "\t" not in "".join(prompts))  # Below a single title, a tab is refused as a second column.
    assume(separator in ",;" or not any("\n" in each and separator in each for each in prompts))  # As a stray quote.
    table = io.StringIO()
    records = [[prompt if title == "prompt" else "1" for title in header] for prompt in prompts]
    csv.writer(table, delimiter=separator, quoting=quoting).writerows([header, *records])
    folder = write(tmp_path_factory.mktemp("csv"), {"p.csv": table.getvalue()})
    assert read_prompts(folder / "p.csv") == [" ".join(prompt.split()) for prompt in prompts]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "p.csv",
            "id,en,de\n1,a,b",
            r"which column holds the prompts\? Its columns are 'id', 'en', 'de'; .*--prompt_col",
        ),
        ("p.csv", "prompt,caption\na,b", "has both prompt and caption.* choose one with --prompt_column"),
        ("p.csv", "title,long_caption\na,b", "has both title and long_caption"),
        ("p.csv", "a cat\ntext\na dog", "add a header row. If each line is one prompt, name the file"),
        ("p.csv", "a cat,animal\na sign,text\na dog,animal", "Its columns are 'a cat', 'animal'"),
        ("p.csv", "id,prompt,seed\n1,a cube, blue,7", "line 2 does not match the header"),
        ("p.csv", "prompt\n", "holds no rows"),
        ("p.csv", "", "is empty"),
        ("p.json", '{"train": [{"text": "a"}], "val": [{"text": "b"}]}', "not one table: its keys are 'train', 'val'"),
        ("p.json", '["a",', "line 1, column 6 is not valid JSON"),
        ("p.jsonl", '{"prompt": 5}\n{"prompt": "a"}', "line 1: the column prompt holds 5"),
        ("p.jsonl", '{"en": "a"}\n{"de": "b"}', "Its columns are 'en', 'de'"),
        ("p.parquet", parquet({"en": ["a"]}), "Its columns are 'en'"),
        ("p.parquet", parquet({"text": ["a"]})[:-9], "not a whole Parquet file"),
        ("p.json", '{"animals": ["a", "b"], "text": ["c"]}', "its keys are 'animals', 'text'; name the key"),
        ("p.json", '{"description": "mine", "data": ["a"]}', "its keys are 'description', 'data'"),
        ("p.json", '{"prompt_en": ["a"], "category": ["x"]}', "its keys are 'prompt_en', 'category'"),
        ("p.txt", "id\tprompt_en\n1\ta cat", "Its columns are 'id', 'prompt_en'"),
        ("p.txt", "1.jpg\ta cat\n2.jpg\ta dog", "add a header row"),
        ("p.csv", "title,full_description\na,b", "has both title and full_description"),
        ("p.xlsx", "PK", "save the prompts as CSV"),
    ],
    ids=range(21),
)
def test_a_doubt_is_a_question(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read_prompts(write(tmp_path, {name: content}) / name)


def test_a_pipe_is_read(tmp_path):
    read_end, write_end = os.pipe()
    os.write(write_end, FILES["parti.tsv"].encode())
    os.close(write_end)
    (tmp_path / "pipe").symlink_to(f"/dev/fd/{read_end}")
    assert read_prompts(tmp_path / "pipe") == [A, B]
    os.close(read_end)


def test_sampling_takes_the_chosen_column_and_says_what_it_read(trained, tmp_path, capsys):
    write(tmp_path, {"p.csv": "prompt,EN\nein Kreis,a red circle\nleer,\nein Quadrat,a blue square\n"})
    command(
        "sample",
        "--checkpoint",
        trained,
        "--prompts",
        tmp_path / "p.csv",
        "--prompt_column",
        "en",
        "--out",
        tmp_path / "out",
    )
    assert [row["prompt"] for row in rows(tmp_path / "out" / "samples.jsonl")] == ["a red circle", "a blue square"]
    printed = capsys.readouterr()
    assert "2 prompts from the column EN" in printed.out and "without a prompt are left out: 1" in printed.err
