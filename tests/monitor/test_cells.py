"""What a pool logs under ``info_keywords`` reads back as it was."""

import csv
import enum
from pathlib import PurePosixPath

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deeprl_tasks import load_results
from deeprl_tasks.monitor.writer import EpisodeFile

PIECES = [*"019.,+-eE_ '\"\n\r\t\0;é\N{MINUS SIGN}", "100", "nan", "Inf", "infinity", "True", "NA", "None"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


class Colour(str, enum.Enum):  # noqa: UP042 (this kind prints its name, not its value)
    RED = "red"


def written(folder, values, keyword="cell"):
    file = EpisodeFile(folder, "Game", [keyword])
    file.write([1.0] * len(values), [1] * len(values), [[value] for value in values])
    return file.path


@settings(max_examples=400, derandomize=True, deadline=None)
@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=2))
def test_any_text_under_any_key(tmp_path_factory, keyword, texts):
    path = written(tmp_path_factory.mktemp("log"), texts, keyword)
    assert {key: column.tolist() for key, column in load_results(path).columns.items()} == {keyword: texts}


@pytest.mark.parametrize(
    ("value", "cell", "read"),
    [
        ("3,100", "3,100", "3,100"),
        ("1 000", "1 000", "1 000"),
        ("007", "'007", "007"),
        (np.str_("1e5"), "'1e5", "1e5"),
        (PurePosixPath("=1+1"), "'=1+1", "=1+1"),
        (PurePosixPath("12"), "'12", "12"),
        (np.array("@a"), "'@a", "@a"),
        (Colour.RED, "red", "red"),
        (-1.5, "-1.5", -1.5),
        (np.array(-2), "-2", -2),
        (np.bool_(True), "True", 1),
        (None, "", np.nan),
    ],
)
def test_only_numbers_read_as_numbers(tmp_path, value, cell, read):
    path = written(tmp_path, [value])
    assert next(csv.reader(path.read_text().splitlines()[2:]))[3] == cell
    np.testing.assert_equal(load_results(path).columns["cell"].tolist(), [read])


def test_other_line_ends_keep_text_but_formatted_returns_show_an_edited_file(tmp_path):
    path = written(tmp_path, ["3,100"])
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert load_results(path).columns["cell"].tolist() == ["3,100"]
    path.write_bytes(path.read_bytes().replace(b"\n1.000000,", b'\n"1,000.5",'))
    assert load_results(path).columns["cell"].tolist() == [3100]


def test_a_file_cut_inside_text_with_line_breaks_gives_its_whole_rows(tmp_path):
    texts = ['a\n"b"\n', "c\r\nd"]
    path = written(tmp_path, texts)
    data = path.read_bytes()
    for size in range(data.rindex(b"1.000000,1,"), len(data) - 1):
        path.write_bytes(data[:size])
        assert load_results(path).columns["cell"].tolist() == texts[:1], data[:size]
