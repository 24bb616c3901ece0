"""Logs as people have them."""

import csv
import io

import numpy as np
import pytest

from deeprl_tasks import load_results

HEADER = '#{"t_start": 1700000000.5, "env_id": "Café-v0"}\n'
ROWS = "12.500000,20,0.512345\n-1234.250000,1500,12.003101\n7.000000,7,1300.250001\n"
CLEAN = f"{HEADER}r,l,t\n{ROWS}"


def through_spreadsheet(delimiter=",", number="{:.10g}".format, **options):
    rows = list(csv.reader(io.StringIO(CLEAN)))
    rows[2:] = [[number(float(cell)) for cell in row] for row in rows[2:]]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows([*row, "", ""][:3] for row in [*rows, [""]])
    return text.getvalue()


def german(number):
    return f"{number:,.6f}".translate(str.maketrans(",.", ".,"))


SAME = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "baselines on windows": CLEAN.replace("#", "# ").replace("}", "} ").replace("\n", "\r\r\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "cp1252": CLEAN.encode("cp1252"),
    "no last line end": CLEAN.rstrip(),
    "blank lines": CLEAN.replace("\n", "\n\n"),
    "zeros after a power cut": CLEAN + "\0" * 50,
    "title": f"My best run\n\n{CLEAN}",
    "typed": f"{HEADER}R, L, T\n{ROWS.replace(',', ', ')}",
    "spreadsheet": through_spreadsheet(),
    "all quoted": through_spreadsheet(quoting=csv.QUOTE_ALL),
    "tabs": through_spreadsheet("\t"),
    "thousands": through_spreadsheet(number="{:,.6f}".format),
    "exponents": through_spreadsheet(number="{:.12E}".format),
    "semicolons": through_spreadsheet(";"),
    "decimal commas": through_spreadsheet(";", german),
    "quoted decimal commas": through_spreadsheet(",", german),
}

BROKEN = {
    "text as a return": (CLEAN + "oops,1,1400.0\n", "line 6"),
    "half a step": (CLEAN + "1.0,1.5,1400.0\n", "whole number"),
    "endless time": (CLEAN + "1.0,1,inf\n", "line 6"),
    "short row in the middle": (f"{HEADER}r,l,t\n1.0,2\n{ROWS}", "line 3"),
    "row appended to a torn one": (f"{HEADER}r,l,t\n1.0,2{ROWS}", "line 3"),
    "two logs in one": (CLEAN * 2, "second header"),
    "no column names": (HEADER + ROWS, "column names"),
    "another table": ("a,b\n1,2\n", "'a,b'"),
    "repeated column": (f"{HEADER}r,l,t,r\n1,1,1,2\n", "two columns"),
    "broken header": ('#{"t_start": \nr,l,t\n', "JSON"),
    "date as start": ('#{"t_start": "today"}\nr,l,t\n', "t_start"),
    "broken link": ('#{"t_start": 1, "resumes": {"file": "a"}}\nr,l,t\n', "resumes"),
    "newer format": ('#{"t_start": 1, "format": 2}\nsomething else\n', "format 2"),
    "decimals or thousands": (f"{HEADER}r;l;t\n1.234;5;2.500\n", "thousands"),
    "workbook": (b"PK\x03\x04" + bytes(range(256)), "Save it as CSV"),
    "noise": (bytes(range(256)), "column names"),
}


def load(folder, content, name="0.monitor.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_results(folder)


@pytest.mark.parametrize("form", SAME)
def test_reads_like_the_clean_file(tmp_path, caplog, form):
    results = load(tmp_path, SAME[form])
    assert results.returns.tolist() == [12.5, -1234.25, 7.0]
    assert results.lengths.tolist() == [20, 1500, 7]
    assert results.times.tolist() == [0.512345, 12.003101, 1300.250001]
    assert (set(results.games), results.columns, caplog.text) == ({"Café-v0"}, {}, "")


@pytest.mark.parametrize("form", BROKEN)
def test_the_error_names_the_file_and_the_cause(tmp_path, form):
    content, cause = BROKEN[form]
    with pytest.raises(ValueError, match=rf"0\.monitor\.csv.*{cause}"):
        load(tmp_path, content)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_a_file_cut_anywhere_gives_its_whole_rows(tmp_path, line_end):
    content = CLEAN.replace("\n", line_end).encode()
    rows = [(12.5, 20), (-1234.25, 1500), (7.0, 7)]
    for size in range(len(content) + 1):
        results = load(tmp_path, content[:size])
        whole = sum(row.encode() in content[:size] for row in ROWS.splitlines())
        # With no row above it, a time that has begun its decimals could be whole.
        whole = max(whole, b"12.500000,20,0.5" in content[:size])
        assert list(zip(results.returns, results.lengths, strict=True)) == rows[:whole]


@pytest.mark.parametrize("tail", ["2.0,2", "2.0,2,2.0,", '2.0,2,2.0,"a, '])
def test_a_torn_row_is_reported(tmp_path, caplog, tail):
    assert len(load(tmp_path, f"{HEADER}r,l,t,level\n1.0,1,1.0,cave\n{tail}")) == 1
    assert "0.monitor.csv, from line 4 on" in caplog.text


@pytest.mark.parametrize(
    ("names", "rows", "warns"),
    [
        ("r,l,t,score", "1.0,1,1.0,15\n2.0,2,2.0,1", True),
        ("r,l,t,score", "1.0,1,1.0,\n2.0,2,2.0,", True),
        ("r,l,t,score", '1.0,1,1.0,"15"\n2.0,2,2.0,"1"', False),
        ("r,l,t", "1.0,1,1.25\n2.0,2,2.12345", False),
    ],
)
def test_a_file_saved_without_its_last_line_end_keeps_its_last_episode(tmp_path, caplog, names, rows, warns):
    assert load(tmp_path, f"{HEADER}{names}\n{rows}").returns.tolist() == [1, 2]
    assert ("'score' may be cut short" in caplog.text) == warns == bool(caplog.text)


@pytest.mark.parametrize("header", ['"#{""t_start"": 5}",,\r\nr,l,t', '#{"t_start": 5}\r\nr;l;t'])
def test_a_spreadsheets_last_row_needs_no_line_end_and_no_decimals(tmp_path, caplog, header):
    rows = "\r\n1,10,0.25\r\n2,20,1".replace(",", header[-2])
    assert (load(tmp_path, header + rows).times.tolist(), caplog.text) == ([0.25, 1], "")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", ["café", "a\N{NO-BREAK SPACE}b", "½ of ÀÉÎ, €5", "“q” coding: latin-1"])
def test_text_in_each_encoding(tmp_path, encoding, text):
    content = f'#{{"t_start": 1}}\nr,l,t,level\n1.0,1,1.0,"{text}"\n'
    assert load(tmp_path, content.encode(encoding)).columns["level"].tolist() == [text]


@pytest.mark.parametrize(
    ("encoding", "cut"), [("utf-8", 1), ("utf-8", 2), ("utf-8", 3), ("utf-16", 1), ("utf-16", 2)]
)
def test_a_row_torn_in_mid_character_is_left_out_and_spoils_no_other(tmp_path, caplog, encoding, cut):
    content = f"{HEADER}r,l,t,level\n1.0,1,1.0,日本語\n2.0,2,2.0,日😀".encode(encoding)[:-cut]
    results = load(tmp_path, content)
    assert (results.columns["level"].tolist(), set(results.games)) == (["日本語"], {"Café-v0"})
    assert "incomplete" in caplog.text


def test_a_file_in_another_encoding_still_gives_its_numbers(tmp_path):
    assert load(tmp_path, "r,l,t,level\n5.0,1,1.0,→日本語\n".encode("shift_jis")).returns.tolist() == [5]


def test_sorted_rows_are_put_back_in_order(tmp_path, caplog):
    assert load(tmp_path, f"{HEADER}t,r,l\n2.0,9,1\n1.0,5,1\n").returns.tolist() == [5, 9]
    assert "backwards" in caplog.text


def test_baselines_json_lines(tmp_path):
    lines = '{"t_start": 5.0, "env_id": "Pong"}\n{"r": -21.0, "l": 800, "t": 1.5, "lives": 2}\n{"r": -2'
    results = load(tmp_path, lines, "0.monitor.json")
    assert results.to_frame().to_numpy().tolist() == [[-21.0, 800, 1.5, "Pong", 2.0]]


def test_a_file_whose_first_line_was_deleted(tmp_path):
    results = load(tmp_path, f"r,l,t\n{ROWS}")
    assert (len(results), set(results.games)) == (3, {"unknown"})


def test_empty_files_and_companions_do_no_harm(tmp_path):
    (tmp_path / "1.monitor.csv").touch()
    for name in ("._0.monitor.csv", "~$0.monitor.csv", "progress.csv"):
        (tmp_path / name).write_bytes(b"\x00\x05junk\n")
    assert len(load(tmp_path, CLEAN)) == 3


@pytest.mark.parametrize("delimiter", ",;")
def test_kinds_of_extra_columns(tmp_path, delimiter):
    text = f"{HEADER}r,l,t,won,score,region\nnan,1,1.5,TRUE,,NA\n-inf,1,2.5,False,0.5,None\n"
    results = load(tmp_path, text.replace(",", delimiter))
    np.testing.assert_equal(results.returns, [np.nan, -np.inf])
    np.testing.assert_equal(results.columns["won"], [1.0, 0.0])
    np.testing.assert_equal(results.columns["score"], [np.nan, 0.5])
    assert results.columns["region"].tolist() == ["NA", "None"]
