"""The table of what changed, what was judged, and what a page shows without a click."""

import re
from pathlib import Path

import pytest
from documents import save, scored, timed
from pages import Page, as_github_shows

from halfproof.baselines.baseline import baseline_of
from halfproof.baselines.compare import compared
from halfproof.baselines.runs import Runs
from halfproof.baselines.slowdowns import Bands
from halfproof.record.files import load
from halfproof.report.page import page
from halfproof.report.render import markdown

MARKUP = "<b>|*x*|[a](b)"


@pytest.fixture
def run(tmp_path):
    def against(old, new):
        old, new = (load(Path(save(tmp_path / "run.json", rows))) for rows in (old, new))
        return {"": compared(new, baseline_of([old], "old"), Bands())}

    return against


def rows(case="ner", f1=0.89, peak=4_000_000, digest="a" * 64):
    files = {"checkpoint": {"path": case, "size": 1200, "sha256": digest}, "data": [{"path": case}]}
    counts = {"workload": {"examples": 1, "digest": 1}, "memory": {"peak_bytes": peak}}
    return [scored(f1, case=case, sources=files), timed(case=case, **counts)]


def unfolded(html):
    return Page(re.sub(r"(?s)<details>.*?</details>", "", html))


def test_a_passing_page_opens_with_the_answers_then_the_plots_then_the_tables(run):
    shown = unfolded(page(Runs(run(rows(), rows(f1=0.8895)), {})))
    assert "The gate passes." in shown.texts
    parts = "Answer", "How much worse", "How much faster", "0.8900 to 0.8895", "FPS (1 thread)"
    assert re.search(".*".join(map(re.escape, (*parts, "Worse by", "What was judged"))), shown.text)
    assert shown.tags.count("svg") == 2


def test_a_flagged_figure_is_marked_and_users_text_stays_text(run):
    runs = run(rows(MARKUP), rows(MARKUP, peak=104_000_000, digest="b" * 64))
    for shown in Page(page(Runs(runs, {}))), as_github_shows(markdown(runs)):
        assert "b" not in shown.tags
        assert f"{MARKUP} BF16 onednn, 1 thread F1 score 0.8900" in shown.text
        assert "4 MB to 104 MB (flagged)" in shown.texts
        assert f"{MARKUP} Checkpoint {MARKUP} 1.2 kB {'b' * 12}" in shown.text
        assert f"went from {MARKUP} ({'a' * 12}) to {MARKUP} ({'b' * 12})" in shown.text


def test_a_harmed_slice_is_shown_without_a_click_and_the_others_with_their_row(run):
    def part(name, value, cause=None):
        score = {"fp32": 0.9, "value": value, "drop": 0.9 - value, "limit": 0.05}
        return {"name": name, "examples": 1200, "metric": "f1", "score": score, "cause": cause}

    row = scored(slices=[part(MARKUP, 0.5, "accuracy"), part("rare", 0.8), part("fine", 0.9)])
    runs = run([row], [row])
    html = page(Runs(runs, {}))
    harmed = f"{MARKUP} onednn 1,200 F1 score 0.9000 0.5000 0.4000 0.05 fail (accuracy)"
    for shown in unfolded(html), as_github_shows(markdown(runs)):
        assert harmed in shown.text
        assert "rare" not in shown.texts
    assert "0.1000 0.05 over, but not proven fine" in Page(html).text


def test_the_markdown_fits_a_comment_and_keeps_the_flagged_lines(run):
    def many(last_peak):
        names = [f"{number:03} {'<name> ' * 20}" for number in range(200)]
        return [*(row for name in names for row in rows(name)), *rows("zebra", peak=last_peak)]

    text = markdown(run(many(4_000_000), many(104_000_000)))
    assert len(text) < 65_536
    assert "4 MB to 104 MB (flagged)" in text
