"""The plot that a recommendation's page opens with."""

from itertools import combinations
from unittest.mock import patch

import pytest
from documents import save, scored
from matplotlib.text import Annotation, Text
from pages import Page
from test_report import HOSTILE

from halfproof.baselines.runs import Runs
from halfproof.record.files import load
from halfproof.report.drawing import to_svg
from halfproof.report.page import page
from halfproof.report.trade_off import trade_off


def tried(backend, speed=None, worse_by=None, cause=None, limit=0.01):
    found = {"precision": "int8", "mode": "candidate", "backend": backend, "cause": cause}
    found |= {"code": "run(model)", "reason": "so it was."}
    if speed:
        bounds = {"lower": speed - 0.1, "upper": speed + 0.1}
        found["speedup"] = {"value": speed, **bounds, "limit": 1.05}
    if worse_by is not None:
        harm = {"case": "ner", "metric": "f1", "fp32": 0.89, "value": 0.89 - worse_by}
        bounds = {"at_least": worse_by - 0.003, "at_most": worse_by + 0.004}
        found["harms"] = [harm | bounds | {"worse_by": worse_by, "limit": limit}]
    return found


@pytest.fixture
def document(tmp_path):
    def make(winner, *others, rows=(), verdict="pass"):
        answer = winner | {"verdict": verdict, "cases": ["ner"], "device": "cpu", "others": others}
        save(tmp_path / "results.json", list(rows), recommendation=answer)
        return load(tmp_path)

    return make


def drawn(document):
    """The plot, and its panels."""
    with patch("halfproof.report.trade_off.to_svg", side_effect=to_svg) as watched:
        plot = trade_off(document)
    return plot, watched.call_args.args[0].figure.axes


def lines(axes):
    """The points of each line, by its marker or style."""
    found = {}
    for line in axes.lines:
        kind = line.get_linestyle() if line.get_marker() == "None" else line.get_marker()
        found.setdefault(kind, []).append(line.get_xydata().round(6).tolist())
    return found


def texts(axes):
    return [text.get_text() for text in axes.texts if text.get_text()]


def test_each_configuration_is_where_its_figures_say(document):
    others = [
        tried("ruined", 5.0, 0.3, "accuracy"),
        tried("open", 4.0, 0.008, "too-few-examples"),
        tried("slower", 2.0, cause="slow"),
        tried("missing", cause="unavailable"),
    ]
    plot, (top, strip) = drawn(document(tried("best", 3.0, 0.002), *others))
    found = lines(top)
    assert (found["*"], found["X"], found["D"]) == ([[[3, 0.2]]], [[[5, 30]]], [[[4, 0.8]]])
    assert [[2.9, 0.2], [3.1, 0.2]] in found["-"]
    assert [[3, -0.1], [3, 0.6]] in found["-"]
    assert found["--"] == [[[0, 1], [1, 1]]]
    assert found[":"] == [[[1.05, 0], [1.05, 1]]]
    assert top.yaxis.get_major_formatter()(1) == "0.01"

    # What has no drop is not drawn at a drop of zero, where there is only stock FP32.
    assert found["o"] == [[[1, 0]]]
    assert strip.get_title("left") == "Accuracy not checked"
    assert lines(strip)["o"] == [[[2, 0]]]
    assert ["slower" in text for text in texts(strip)] == [True]
    assert "not shown: INT8" in plot.note
    assert "missing" in plot.note


@pytest.mark.parametrize(("verdict", "stars"), [("pass", [[[1, 0]]]), ("inconclusive", None)])
def test_stock_fp32_has_the_star_only_if_it_is_the_answer(document, verdict, stars):
    other = tried("open", 4.0, 0.008, "too-few-examples")
    _, [top] = drawn(document(tried("native"), other, verdict=verdict))
    assert lines(top).get("*") == stars


def test_different_limits_are_shown_as_shares(document):
    _, [top] = drawn(document(tried("a", 3.0, 0.002), tried("b", 4.0, 0.002, "accuracy", 0.001)))
    assert lines(top)["X"] == [[[4, 2]]]
    assert top.yaxis.get_major_formatter()(1) == "100%"


def test_a_score_that_is_not_finite_is_not_plotted_as_a_drop(document):
    broken = tried("nan", 4.0, 0.0, "nonfinite")
    broken["harms"][0] |= dict.fromkeys(["value", "worse_by", "at_least", "at_most"])
    _, (top, strip) = drawn(document(tried("best", 3.0, 0.002), broken, rows=[scored()]))
    assert "X" not in lines(top)
    assert lines(strip)["X"] == [[[4, 0]]]
    assert "no score" in strip.get_title("left")


@pytest.mark.parametrize(("higher_is_better", "height"), [(True, 0.2), (False, -0.2)])
def test_an_older_file_takes_the_direction_from_its_rows(document, higher_is_better, height):
    winner = tried("best", 3.0, 0.002)
    del winner["harms"][0]["worse_by"], winner["harms"][0]["at_least"]
    row = scored()
    row["metrics"]["f1"]["higher_is_better"] = higher_is_better
    _, [top] = drawn(document(winner, rows=[row]))
    assert lines(top)["*"] == [[[3, height]]]


def test_the_labels_of_close_points_do_not_cover_each_other(document):
    close = [tried(f"way {n}", 3 + n / 100, 0.008, "too-few-examples") for n in range(6)]
    _, [top] = drawn(document(tried("best", 2.9, 0.005), *close))
    top.figure.draw_without_rendering()
    labels = [each for each in top.texts if isinstance(each, Annotation) and each.get_text()]
    boxes = [Text.get_window_extent(label) for label in labels]
    assert len(boxes) == 9
    assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))


def test_the_labels_of_wide_intervals_stay_in_the_plot(document):
    others = [tried("a long name " * 4, speed, cause="slow") for speed in (0.6, 1.3, 1.9, 2.8)]
    for other in others:
        other["speedup"] |= {"lower": 0.5, "upper": 3.0}
    _, (_, strip) = drawn(document(tried("best", 2.9, 0.005), *others))
    strip.figure.draw_without_rendering()
    boxes = [label.get_window_extent() for label in strip.texts]
    assert len(boxes) == 4
    assert all(strip.bbox.x0 < box.x0 and box.x1 < strip.bbox.x1 for box in boxes)


def test_the_page_opens_with_the_answer_and_the_plot_and_names_stay_text(document):
    html = page(Runs({"": document(tried(HOSTILE, 3.0, 0.002), tried("$a$", 2.0))}, {}))
    assert html.index("<h1>Ship ner") < html.index("<svg") < html.index("<table")
    shown = Page(html)
    assert "script" not in shown.tags
    assert sum(HOSTILE in text for text in shown.texts) >= 3  # the title, the heading and a label


def test_there_is_no_plot_if_nothing_was_timed(document):
    assert "<svg" not in page(Runs({"": document(tried("native"), verdict="fail")}, {}))
