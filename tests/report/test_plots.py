import numpy as np
import pytest

from deeprl_tasks.report.curves import plot_curves
from deeprl_tasks.report.runs import load_runs
from deeprl_tasks.report.tables import paper_table
from tests.report.logs import write_run


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


@pytest.mark.parametrize(
    ("x", "places"), [("steps", [10, 20, 30]), ("episodes", [1, 2, 3]), ("time", [1, 2, 3])]
)
def test_a_curve_is_the_trailing_mean(tmp_path, x, places):
    [panel] = plot_curves(load_runs(write_run(tmp_path, [0, 2, 6])), x=x, window=2).axes
    assert panel.lines[0].get_xydata().T.tolist() == [places, [0, 1, 4]]
    assert not panel.collections


def test_seeds_make_a_mean_and_a_band(tmp_path):
    write_run(tmp_path / "ppo" / "0", [0, 0, 0])
    write_run(tmp_path / "ppo" / "1", [2, 2])
    figure = plot_curves(load_runs(tmp_path), window=1)
    together, alone = figure.axes[0].lines
    assert together.get_xydata().tolist() == [[10, 1], [20, 1]]
    assert (alone.get_xydata()[-1].tolist(), alone.get_linestyle()) == ([30, 0], ":")
    band = figure.axes[0].collections[0].get_paths()[0].vertices[:, 1]
    np.testing.assert_allclose([band.min(), band.max()], [1 - 2**0.5, 1 + 2**0.5])
    assert legend(figure) == ["ppo (2 seeds)"]


def test_a_group_keeps_its_colour_across_games(tmp_path):
    for algo, game in [("a2c", "Pong"), ("ppo", "Pong"), ("ppo", "Qbert")]:
        write_run(tmp_path / algo / game, [1, 2], env_id=game)
    figure = plot_curves(load_runs(tmp_path))
    pong, qbert = figure.axes
    assert (pong.get_title(), qbert.get_title(), legend(figure)) == ("Pong", "Qbert", ["a2c", "ppo"])
    assert pong.lines[0].get_color() != pong.lines[1].get_color() == qbert.lines[0].get_color()


def test_a_long_run_is_thinned_out_to_its_very_end(tmp_path):
    [line] = plot_curves(load_runs(write_run(tmp_path, range(5000))), window=3).axes[0].lines
    assert len(line.get_xdata()) <= 500
    assert line.get_xydata()[-1].tolist() == [50_000, 4998]


@pytest.mark.parametrize(("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("PDF", b"%PDF")])
def test_formats_and_odd_names(tmp_path, suffix, start):
    write_run(tmp_path / "_$a^$", [1])
    path = tmp_path / "new" / f"curves.{suffix}"
    assert legend(plot_curves(load_runs(tmp_path), path))[0].strip() == "_$a^$"
    assert path.read_bytes().startswith(start)


def test_nothing_to_draw(tmp_path):
    with pytest.raises(ValueError, match="no run has finished an episode"):
        plot_curves(load_runs(write_run(tmp_path, [])))


def test_the_band_can_be_the_tables_interval(tmp_path):
    for seed, returns in enumerate([[0, 0], [1, 4], [5]]):
        write_run(tmp_path / str(seed), returns)
    runs = load_runs(tmp_path)
    band = plot_curves(runs, window=1, band="ci95").axes[0].collections[0].get_paths()[0].vertices
    for step in (10, 20):  # with three seeds, then two
        [row] = paper_table(runs, step, window=1).itertuples()
        edges = band[band[:, 0] == step, 1]
        np.testing.assert_allclose([edges.min(), edges.max()], [row.mean - row.ci95, row.mean + row.ci95])
