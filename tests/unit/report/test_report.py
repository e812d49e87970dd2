import csv
import re
from pathlib import Path

import pytest
from documents import MACHINE, brought, failing, gemm, save, scored, timed
from gates import HEALTHY
from hypothesis import given, settings
from hypothesis import strategies as st
from pages import Page, as_github_shows

from halfproof.cli import main
from halfproof.record.files import load
from halfproof.report.plots import trends
from halfproof.report.render import markdown

HOSTILE = "<script>|=1+1"


@pytest.fixture
def report(tmp_path):
    def run(*paths):
        assert main(["report", *map(str, paths), "-o", str(tmp_path / "out")]) == 0
        html, md, table = (
            (tmp_path / f"out/report.{kind}").read_text() for kind in ("html", "md", "csv")
        )
        return Page(html), as_github_shows(md), list(csv.DictReader(table.splitlines(True)))

    return run


def test_the_page_answers_first_with_failures_on_top_and_fetches_nothing(report, tmp_path):
    broken = failing(scored(0.5, case="broken", reproduce="halfproof check x:y"), "accuracy")
    rows = [scored(), timed(), broken, gemm(reproduce="halfproof ops sizes.txt")]
    html, md, _ = report(save(tmp_path / "run.json", rows))
    for shown in (html, md):
        assert re.search(r"The gate fails.*broken.*no \(accuracy\).*ner.* yes .*1.60x", shown.text)
    assert html.tags.count("svg") == 2
    assert {"halfproof check x:y", "halfproof ops sizes.txt", "F1 score"} <= set(html.texts)
    links = [value for name, value in html.attributes if name.endswith(("src", "href"))]
    assert all(link.startswith("#") for link in links)
    assert not {"script", "link"} & set(html.tags)


@pytest.mark.parametrize(
    ("rows", "more", "headline"),
    [
        ([scored()], {}, "The gate passes."),
        ([scored()], {"complete": False}, "The run is incomplete"),
        ([scored()], {"problems": ["bf16 is required."]}, "The gate fails."),
        ([scored(), failing(gemm(), "accuracy")], {}, "The gate fails."),
        ([scored(), failing(timed(), "noisy", "inconclusive")], {}, "The gate is not settled."),
        ([failing(timed(), "not-timed", "skipped")], {}, "Nothing was judged."),
        ([], {"machine": {}}, "Nothing was judged."),
        (
            [scored(), failing(timed(), "not-timed", "skipped")],
            {},
            "Accuracy passes. Speed was not",
        ),
    ],
)
def test_the_headline(report, tmp_path, rows, more, headline):
    html, md, _ = report(save(tmp_path / "run.json", rows, **more))
    assert html.texts[0].startswith(f"halfproof: {headline}")
    assert md.texts[0].startswith(f"halfproof: {headline}")


@pytest.mark.parametrize(
    ("rows", "answer"),
    [
        ([timed()], "not judged"),
        ([scored(), failing(timed(), "slow")], "yes"),
        ([scored(), failing(timed(), "error")], "no (error)"),
        ([failing(scored(), "too-few-examples", "inconclusive")], "not proven (too-few-examples)"),
    ],
)
def test_only_proven_accuracy_says_yes(report, tmp_path, rows, answer):
    assert answer in report(save(tmp_path / "run.json", rows))[0].texts


@pytest.mark.parametrize(
    ("second", "speeds"),
    [
        (timed(1.5, threads=2), "1.60x on 1 thread, 1.50x on 2 threads: pass"),
        (
            failing(timed(0.8, threads=2), "slow"),
            "1.60x on 1 thread: pass; 0.80x on 2 threads: fail (slow)",
        ),
    ],
)
def test_the_summary_names_each_speedups_threads(report, tmp_path, second, speeds):
    assert speeds in report(save(tmp_path / "run.json", [timed(), second]))[1].texts


def test_a_hostile_name_stays_text_from_the_test_to_every_file(gate, pytester):
    renamed = f"replace(specimen('plain_bf16'), name={HOSTILE!r})"
    source = "from dataclasses import replace\n" + HEALTHY.replace(
        "specimen('plain_bf16')", renamed
    )
    assert gate(source).ret == 0
    folder = pytester.path / "halfproof-report"
    html, md = Page((folder / "report.html").read_text()), (folder / "report.md").read_text()
    for shown in (html, as_github_shows(md)):
        assert HOSTILE in shown.texts
        assert "script" not in shown.tags
    with (folder / "report.csv").open(newline="") as table:
        assert next(csv.DictReader(table))["case"] == HOSTILE


@pytest.mark.parametrize("text", [HOSTILE, "=1+1", "$\\frac{", "</svg><b>", "_粵語\ud800"])
def test_every_kind_of_users_text_stays_text(report, tmp_path, text):
    scores = {key: {"fp32": 1, "value": 0.5} for key in ("precision", "recall", "f1")}
    row = failing(scored(0.5, case=text, reproduce=text, warnings=[text]), "accuracy") | {
        "reason": text,
        "classes": {text: {"gold": 3, "metrics": scores}},
        "changed_examples": [{"index": 0, "change": text, "text": text}],
        "diagnosis": {"summary": text, "modules": [{"name": text}]},
    }
    for night in "12":
        save(tmp_path / f"runs/{night}.json", [row, timed(case=text)], machine={"cpu": text})
    html, md, table = report(tmp_path / "runs")
    visible = text.encode(errors="backslashreplace").decode()
    for shown in (html, md):
        assert visible in shown.texts
        assert not {"script", "b"} & set(shown.tags)
    assert table[0]["case"] == ("'=1+1" if text == "=1+1" else visible)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.text(alphabet="a1 \\`*_[]()<>|&;#~-+.!=$", min_size=1, max_size=8)
    .map(str.strip)
    .filter(bool)
)
def test_markdown_shows_any_name_as_it_is(tmp_path_factory, name):
    path = tmp_path_factory.getbasetemp() / "any.json"
    save(path, [failing(scored(case=name), "accuracy")])
    shown = as_github_shows(markdown({"": load(path)}))
    assert name in shown.texts
    assert f"{name} at bf16 (onednn, cpu): fail (accuracy): it is accuracy." in shown.texts


def test_markdown_fits_a_pull_request_however_large_the_run(report, tmp_path):
    rows = [
        failing(scored(case=f"model {n}"), "error") | {"reason": "x" * 9000} for n in range(400)
    ]
    report(save(tmp_path / "run.json", rows))
    assert len((tmp_path / "out/report.md").read_text()) < 65_536


def test_machines_get_a_column_each(report, tmp_path):
    here = save(tmp_path / "a.json", [scored(), timed(), scored(case="only here")])
    rows = [failing(scored(), "nonfinite"), timed(2.5, threads=8)]
    there = save(tmp_path / "b.json", rows, machine=MACHINE | {"cpu": "Other CPU"})
    html, md, table = report(here, there)
    for shown in (html, md):
        assert re.search(
            r"Configuration Bench CPU Other CPU ner .* yes.*1.60x.*no \(nonfinite\).*2.50x",
            shown.text,
        )
        assert "not run" in shown.texts
    assert [line["run"] for line in table] == ["Bench CPU"] * 3 + ["Other CPU"] * 2


@pytest.mark.parametrize("machines", [1, 2])
def test_runs_of_operators_alone_show_those_and_no_table_of_models(
    report, tmp_path, capsys, machines
):
    for number in range(machines):
        save(tmp_path / f"runs/{number}.json", [gemm()], machine=MACHINE | {"cpu": f"CPU {number}"})
    html, md, _ = report(tmp_path / "runs")
    terminal = capsys.readouterr().out
    for shown in (html.text, md.text, terminal):
        assert "May it ship" not in shown
        assert len(re.findall(r"GEMMs +BF16 +cpu +1 pass", shown)) == machines


def test_a_folder_shows_its_latest_run_and_the_trends(report, tmp_path):
    for name, day, ratio in (("a", 3, 1.3), ("b", 1, 1.6), ("c", 2, 1.5)):
        run = {"date": f"2027-01-0{day}T02:00:00+00:00"}
        save(tmp_path / f"runs/{name}/results.json", [scored(), timed(ratio), gemm()], run=run)
    (tmp_path / "runs/a/out.json").write_text('{"benchmarks": []}')
    html, _, table = report(tmp_path / "runs")
    assert table[1]["speedup.value"] == "1.3"
    assert html.tags.count("svg") == 2 + 3
    assert re.search("Trends.*ner at BF16 on cpu: speed-up.*2027-01-01", html.text)


def test_jobs_that_split_a_night_do_not_hide_each_other(report, tmp_path):
    untimed = failing(timed(), "not-timed", "skipped")
    save(tmp_path / "runs/1.json", [failing(scored(), "nonfinite"), untimed])
    save(tmp_path / "runs/2.json", [scored(backend="ipex"), timed()])
    assert "no (nonfinite)" in report(tmp_path / "runs")[0].texts


def test_each_named_report_folder_gets_a_column(report, tmp_path):
    save(tmp_path / "a/results.json", [failing(scored(), "nonfinite")])
    save(tmp_path / "b/results.json", [scored()])
    assert {"no (nonfinite)", "yes"} <= set(report(tmp_path / "a", tmp_path / "b")[0].texts)


@pytest.mark.parametrize(("day", "shown"), [(1, False), (3, True)])
def test_a_night_that_never_started_shows_until_the_next(report, tmp_path, day, shown):
    save(tmp_path / "runs/good.json", [scored()], run={"date": "2027-01-02"})
    run = {"date": f"2027-01-0{day}"}
    save(tmp_path / "runs/broken.json", [], machine={}, complete=False, run=run)
    assert ("The run is incomplete" in report(tmp_path / "runs")[0].text) == shown


@pytest.mark.parametrize(
    ("rows", "more", "shown"),
    [
        ([], {"machine": {}, "complete": False}, True),
        ([], {"complete": False}, True),
        ([scored()], {"problems": ["fp16 is required, but no test judged it."]}, True),
        ([scored(), failing(scored(case="other"), "nonfinite")], {}, True),
        ([failing(scored(), "nonfinite")], {}, False),  # the later job judged it again
        ([scored(), scored(case="other")], {}, False),
    ],
)
@pytest.mark.parametrize("day", [1, 2])
def test_a_later_job_hides_none_of_that_nights_failures(report, tmp_path, rows, more, shown, day):
    save(tmp_path / "runs/a.json", rows, run={"date": f"2027-01-0{day}T02:00:00+00:00"}, **more)
    save(tmp_path / "runs/b.json", [scored()], run={"date": "2027-01-02T03:00:00+00:00"})
    headline = re.search("gate fails|is incomplete", report(tmp_path / "runs")[1].text)
    assert bool(headline) == (shown and day == 2)


def test_other_programs_files_in_a_folder_are_passed_over(report, tmp_path):
    save(tmp_path / "runs/results.json", [scored()])
    (tmp_path / "runs/trainer_state.json").write_text('{"loss": NaN}')
    (tmp_path / "runs/._results.json").write_bytes(b"\0\5\26\7Mac OS X")
    (tmp_path / "runs/.vscode").mkdir()
    (tmp_path / "runs/.vscode/settings.json").write_text("// a comment\n{}")
    assert len(report(tmp_path / "runs")[2]) == 1


def test_a_superseded_runs_report_is_not_overwritten(tmp_path, capsys):
    save(tmp_path / "a/results.json", [failing(scored(), "nonfinite")], run={"date": "2027-01-01"})
    save(tmp_path / "b/results.json", [scored()], run={"date": "2027-01-02"})
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "a")]) == 2
    assert "holds another run's report" in capsys.readouterr().err


def test_another_runs_report_is_not_overwritten(tmp_path, capsys):
    save(tmp_path / "live/results.json", [failing(scored(), "nonfinite")])
    passing = save(tmp_path / "other.json", [scored()])
    assert main(["report", passing, "-o", str(tmp_path / "live")]) == 2
    assert "holds another run's report" in capsys.readouterr().err


def test_a_weight_only_model_shows_both_shares_and_the_layers_left_out(report, tmp_path):
    rows = [brought(scored(), stored=0.9, skipped=["head", "blocks.0.gate"])]
    html, md, (line,) = report(save(tmp_path / "run.json", rows))
    for shown in (html, md):
        assert {"INT8", "my export, cpu", "yes", "90% stored, 0% computed"} <= set(shown.texts)
    assert "with weights stored in int8 90.0% computed in fp32 1,000 100.0%" in html.text
    assert "2 layers not in INT8 Layer head blocks.0.gate" in html.text
    assert (line["low_precision_share"], line["stored_share"]) == ("0.0", "0.9")
    assert line["audit.skipped_layers"] == "head blocks.0.gate"


@pytest.mark.parametrize(("precision", "says_so"), [("mx6", True), ("fp32", False)])
def test_a_precision_that_was_not_verified_is_not_shown_as_a_share(
    report, tmp_path, capsys, precision, says_so
):
    rows = [brought(scored(), precision, computed=None, stored=None)]
    html, md, (line,) = report(save(tmp_path / "run.json", rows))
    for shown in (html, md):
        assert ("not verified" in shown.texts) == says_so
        assert precision.upper() in shown.texts
    assert ("yes; precision not verified" in capsys.readouterr().out) == says_so
    assert line["low_precision_share"] == ""


def test_a_candidate_with_a_baseline_shows_both_speedups(report, tmp_path):
    rows = [brought(timed(stock_speedup=timed(3.2)["speedup"])), timed(precision="int8")]
    html, md, table = report(save(tmp_path / "run.json", rows))
    for shown in (html, md):
        assert "1.60x (3.20x over stock)" in shown.text
        assert "INT8/FP32 Interval INT8/Native Interval" in shown.text
        assert "1.60 1.55 to 1.65 3.20 3.10 to 3.30 pass" in shown.text
    assert "ner at int8 (my export, cpu, 1 thread), over stock" in html.texts  # in the plot
    assert [line["stock_speedup.value"] for line in table] == ["3.2", ""]


def test_each_mode_is_a_configuration_of_its_own(report, tmp_path):
    rows = [scored(mode="pretrained"), failing(scored(mode="cast"), "nonfinite")]
    for shown in report(save(tmp_path / "run.json", rows))[:2]:
        assert re.search(r"onednn cast, cpu no \(nonfinite\).*pretrained, cpu yes", shown.text)


def test_a_users_metric_keeps_its_spelling_scale_and_direction(report, tmp_path):
    mse = {"fp32": 2e-6, "value": 2.01e-6, "drop": -1e-8, "limit": 2e-8, "higher_is_better": False}
    metrics = {"accuracy": {"fp32": 0.9, "value": 0.9}, "logMSE": mse}
    html, md, (line,) = report(save(tmp_path / "run.json", [scored(metrics=metrics)]))
    assert "logMSE (lower is better) 2.000e-06 to 2.010e-06" in html.texts
    assert "logMSE (lower is better) onednn 2.0000e-06 2.0100e-06 1.0000e-08" in md.text
    assert float(line["logMSE.value"]) == 2.01e-6


def test_a_score_that_is_not_finite_is_shown_as_no_number(report, tmp_path):
    row = scored(metrics={"f1": {"fp32": 0.9, "value": None, "limit": 0.01}})
    for night in "12":
        save(tmp_path / f"runs/{night}.json", [failing(row, "nonfinite")])
    html, md, (line,) = report(tmp_path / "runs")
    assert "F1 score 0.9000 to NaN" in html.texts
    assert "nan" not in [*html.texts, *md.texts, *line.values()]


def test_a_figure_that_rounds_to_zero_has_no_sign(report, tmp_path):
    row = scored(0.89 + 1e-9)
    row["metrics"]["f1"] |= {"lower": -2e-9, "upper": -0.0}
    html, _, _ = report(save(tmp_path / "run.json", [row]))
    assert "0.00000 to 0.00000" in html.text
    assert "-0.00000" not in html.text


def test_a_trend_runs_on_past_another_jobs_runs(tmp_path):
    jobs = [[scored()], [timed()]] * 3
    history = [load(Path(save(tmp_path / "run.json", rows))) for rows in jobs]
    scores, speedups = trends(history)
    for plot in (scores, speedups):
        (line,) = re.findall(r'd="([^"]*)" clip-path="[^"]*" style="[^"]*#1f77b4', plot.svg)
        assert re.findall("[ML]", line) == ["M", "L", "L"]
