import json

import pytest
from documents import gemm, scored, timed
from gates import ACCURACY, HEALTHY, causes, results

from halfproof.check.settings import find_settings
from halfproof.cli import main
from halfproof.errors import UsageError
from halfproof.record.schema import ROWS

LIMIT, KNOWN = "[[tool.halfproof.limits]]\n", "[[tool.halfproof.known-failures]]\n"
STAYS_FP32 = ACCURACY.format("specimen('autocast_disabled')")
WAIVER = KNOWN + 'case = "autocast_disabled"\ncause = "{}"\nreason = "The port is under way."\n'


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[tool.halfproof]\nlimit = []", "unknown key, limit. Did you mean limits?"),
        ("[tool.halfprof]\nlimits = []", "misspelt"),
        ("[tool.HalfProof]\nlimits = []", "[tool.HalfProof] looks like a misspelt"),
        ("[tool.halfproof]\n[tool.halfprof]", "[tool.halfprof] looks like a misspelt"),
        ("[[tools.halfproof.limits]]", "[tools.halfproof] looks like a misspelt"),
        ("[[halfproof.limits]]", "[halfproof] looks like a misspelt"),
        ("tool = 3", "tool must be a table"),
        (LIMIT + "max_drop = 0.1", "entry 1 of limits has an unknown key, max_drop. Did you mean"),
        (LIMIT + 'case = "ner"', "sets neither"),
        (LIMIT + "max-drop = 5", "above 0 and below 1"),
        (LIMIT + "max-drop = nan", "above 0 and below 1"),
        (LIMIT + 'min-speedup = "fast"', "positive number"),
        (LIMIT + "min-speedup = true", "positive number"),
        (LIMIT + 'precision = "bfloat16"\nmax-drop = 0.1', "Unknown precision 'bfloat16'"),
        (LIMIT + 'device = "gpu"\nmax-drop = 0.1', "Unknown device 'gpu'"),
        (LIMIT + 'case = ["a", "b"]\nmax-drop = 0.1', "must be one name"),
        ("[tool.halfproof.limits]\nmax-drop = 0.1", "must be a list"),
        (KNOWN + 'case = "ner"\ncause = "slow"\nreason = " "', "needs a reason"),
        (KNOWN + 'case = "ner"\ncause = "not-timed"\nreason = "x"', "Unknown cause"),
        ("[tool.halfproof]\nnoise-band = 10", "above 0 and below 1"),
        ("[tool.halfproof", "pyproject.toml: "),
    ],
)
def test_bad_settings_are_refused(tmp_path, text, complaint):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(UsageError) as refusal:
        find_settings(tmp_path)
    assert complaint in str(refusal.value)


def test_the_last_limit_that_covers_a_trial_holds(tmp_path):
    scopes = ["", 'precision = "fp16"\n', 'case = "ner"\ndevice = "cuda"\n']
    entries = (f"{LIMIT}{scope}min-speedup = {n}\n" for n, scope in enumerate(scopes, 1))
    (tmp_path / "pyproject.toml").write_text("".join(entries))
    (tmp_path / "tests").mkdir()
    settings = find_settings(tmp_path / "tests")

    def limit(case, precision, device, **options):
        trial = {"case": case, "precision": precision, "backend": "native", "device": device}
        return settings.limit("min-speedup", trial, **options)

    assert limit("ner", "bf16", "cpu") == 1
    assert limit("other", "fp16", "cuda") == 2
    assert limit("ner", "fp16", "cuda:1") == 3
    assert limit("gemm", "fp16", "cpu", by_name_only=True) is None


def test_settings_beat_the_code_and_the_command_line_beats_both(gate, pytester):
    pytester.makepyprojecttoml(LIMIT + 'precision = "bf16"\nmax-drop = "0.01%"\nmin-speedup = 3')
    gate(HEALTHY)
    assert causes(pytester) == ["too-few-examples", "slow"]
    gate(HEALTHY, "--halfproof-max-drop=0.01", "--halfproof-min-speedup=1.5")
    assert causes(pytester) == [None, None]


def test_a_misspelt_key_stops_the_run(gate, pytester):
    pytester.makepyprojecttoml(LIMIT + "max-dorp = 0.001")
    run = gate(HEALTHY)
    assert (run.ret, results(pytester)["complete"]) == (2, False)
    assert "Did you mean max-drop?" in run.stdout.str()


def test_a_known_failure_is_waived_for_its_own_cause_only(gate, pytester):
    pytester.makepyprojecttoml(WAIVER.format("not-low-precision"))
    run = gate(STAYS_FP32)
    run.assert_outcomes(xfailed=1, deselected=2)
    run.stdout.fnmatch_lines(["*fails (not-low-precision, known).", "*but for 1 known failure."])
    assert (run.ret, results(pytester)["notes"]) == (0, [])
    assert "The port is under way." in (pytester.path / "halfproof-report/report.md").read_text()

    pytester.makepyprojecttoml(WAIVER.format("accuracy"))
    assert gate(STAYS_FP32).ret == 1


def test_rules_that_match_nothing_are_reported(gate, pytester):
    elsewhere = WAIVER.format("slow") + 'device = "cuda"\n'
    stale_limit = LIMIT + 'case = "renamed"\nmax-drop = 0.001\n'
    pytester.makepyprojecttoml(WAIVER.format("accuracy") + elsewhere + stale_limit)
    gate(HEALTHY).stdout.fnmatch_lines(["*entry 1 of limits*no test*", "*matches no accuracy*"])
    assert len(results(pytester)["notes"]) == 2


@pytest.mark.parametrize(
    ("entry", "rows", "noted"),
    [
        ('case = "ner"\nmin-speedup = 2', [scored(), timed(case="other")], True),
        ('case = "ner"\nmin-speedup = 2', [scored(), timed()], False),
        ('case = "ner"\nmin-speedup = 2', [scored()], False),  # nothing was timed
        ('case = "ner"\nmin-speedup = 2', [gemm()], False),
        ("min-speedup = 2", [gemm()], True),
        ('case = "ner"\nmin-speedup = 2', [gemm(precision="fp32")], True),
        ('case = "ner"\nmax-drop = 0.1', [timed(), scored(case="other")], True),
        ("max-drop = 0.1", [scored(metrics={"relative_error": {"fp32": 0, "value": 0.01}})], True),
        ("max-drop = 0.1", [scored(), timed()], False),
    ],
)
def test_a_limit_that_its_tests_cannot_use_is_reported(tmp_path, entry, rows, noted):
    (tmp_path / "pyproject.toml").write_text(LIMIT + entry)
    assert len(list(find_settings(tmp_path).unused(ROWS.validate_python(rows)))) == noted


def test_other_tables_may_name_halfproof(tmp_path):
    (tmp_path / "pyproject.toml").write_text('[dependency-groups]\nhalfproof = ["halfproof"]')
    assert find_settings(tmp_path).limits == ()


def test_the_command_follows_the_settings(pytester, capsys):
    pytester.makepyfile(
        noise="import torch, halfproof as hp\n"
        "case = hp.Case('noise', torch.nn.Linear(8, 4), "
        "[(torch.randn(20, 8), torch.arange(20) % 4)], hp.Classification())"
    )
    waiver = KNOWN + 'case = "noise"\ncause = "too-few-examples"\nreason = "More are coming."\n'
    pytester.makepyprojecttoml(LIMIT + "max-drop = 0.002\n" + waiver)
    assert main(["check", "noise.py:case", "--only", "accuracy", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)["results"]
    assert (row["metrics"]["accuracy"]["limit"], row["waiver"]) == (0.002, "More are coming.")
