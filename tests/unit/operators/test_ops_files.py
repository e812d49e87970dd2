import json
import subprocess
import sys
from dataclasses import replace
from operator import attrgetter

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import halfproof as hp
from halfproof.operators.shapes import DIRECTIONS, LAYOUTS, Convolution, Gemm

seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)

BENCH = "./rocblas-bench -f gemm -r f32_r --transposeA T -m 3 -n 4 -k 5 --lda 5\n"
CONFIG = """
  input { dimension: [2, 4, 9, 9] format: TENSOR_NHWC }
  filter { dimension: [6, 4, 3, 3] }
  convolution { pad: [1, 1] }
  fwd_algo: CONVOLUTION_FWD_ALGO_FFT
"""
BENCHMARK = "convolution_benchmark {" + CONFIG + "}\n"
TENSILE = """- {MinimumRequiredVersion: 4.6.0}
- schedule
- gfx000
- [Device 0]
- {DataType: 7, TransposeA: false, TransposeB: true}
- []
- [2, 3, 0, 1]
- - - [3, 4, 2, 5]
    - [0, 1.5]
- null
"""
OWN = "- {op: gemm, m: 3, n: 4, k: 5}\n"
PINNED = "- {op: convolution, input: [1, 1, 3, 3], filter: [1, 1, 3, 3], %s}"
JSON = '[{"op": "gemm", "m": 3, "n": 4, "k": 5}]\n'
SAMPLES = {".txt": BENCH, ".textproto": BENCHMARK, ".yaml": TENSILE, ".yml": OWN, ".json": JSON}


@pytest.fixture
def read(tmp_path):
    def read_text(suffix, text):
        (tmp_path / f"cases{suffix}").write_bytes(text.encode())
        return hp.read_ops(tmp_path / f"cases{suffix}")

    return read_text


sizes = st.integers(1, 50_000)
gemms = st.builds(
    Gemm,
    m=sizes,
    n=sizes,
    k=sizes,
    batch=sizes,
    transpose=st.sampled_from(["NN", "NT", "TN", "TT"]),
    alpha=st.floats(-1e20, 1e20),
    beta=st.floats(-2, 2),
)


@st.composite
def convolutions(draw):
    rank, groups = draw(st.integers(2, 3)), draw(st.integers(1, 3))

    def each_axis(low, high):
        return tuple(draw(st.integers(low, high)) for _ in range(rank))

    batch, inputs, outputs = (draw(st.integers(1, 4)) for _ in range(3))
    return Convolution(
        input=(batch, inputs * groups, *each_axis(5, 9)),
        filter=(outputs * groups, inputs, *each_axis(1, 3)),
        pad=each_axis(0, 3),
        stride=each_axis(1, 3),
        dilation=each_axis(1, 2),
        groups=groups,
        direction=draw(st.sampled_from(DIRECTIONS)),
        layout=draw(st.sampled_from(LAYOUTS)),
        flip=draw(st.booleans()),
    )


@seeded
@given(gemms, st.randoms(use_true_random=False), st.sampled_from([" ", "\t", " \\\r\n  "]))
def test_a_bench_line_reads_back_in_any_order_and_spelling(read, gemm, random, gap):
    options = [
        "-f gemm_strided_batched_ex",
        random.choice(["-r bf16_r", "--a_type bf16_r", "--precision=bf16_r"]),
        f"--transposeA {gemm.transpose[0]} --transposeB '{gemm.transpose[1].lower()}'",
        f"{random.choice(['-m', '--sizem'])} {gemm.m} -n {gemm.n} -k {gemm.k}",
        f"{random.choice(['--batch', '--batch_count'])} {gemm.batch}",
        f"--alpha {gemm.alpha} --beta={gemm.beta}",
        "--atomics_not_allowed",
    ]
    random.shuffle(options)
    ending = random.choice(["", " # a note", " 2>&1 | tee log", ">>log"])
    text = f"#!/bin/bash\nset -e\nA=1 /opt/rocblas-bench {gap.join(options)}{ending}\n"
    assert read(".sh", text) == [replace(gemm, label="line 3", listed_type="bf16")]


@seeded
@given(convolutions(), st.booleans())
def test_a_textproto_reads_back_with_lists_or_repeated_fields(read, op, as_lists):
    def repeated(name, values):
        return f"{name}: {list(values)}" if as_lists else " ".join(f"{name}: {v}" for v in values)

    direction = dict(zip(DIRECTIONS, ["FWD", "BWD_DATA", "BWD_FILTER"], strict=True))[op.direction]
    tensors = "\n".join(
        f"{name} {{ {repeated('dimension', getattr(op, name))} format: TENSOR_{op.layout} }}"
        for name in ("input", "filter", "output")
    )
    text = f"""convolution_benchmark {{ {tensors} find_algo: CONVOLUTION_{direction}
      convolution {{ {repeated("pad", op.pad)} {repeated("filter_stride", op.stride)}
        {repeated("dilation", op.dilation)} group_count: {op.groups}
        {"" if op.flip else "mode: CROSS_CORRELATION"} }} }}"""
    listed = replace(op, listed_type="fp32", algorithm="find", math_type="DEFAULT_MATH")
    assert read(".textproto", text) == [listed]


@seeded
@given(st.lists(gemms, min_size=1, max_size=4))
def test_tensile_sizes_read_back(read, listed):
    entries = [[[op.m, op.n, op.batch, op.k, 1, 1], [0, 1.0]] for op in listed]
    text = TENSILE[: TENSILE.index("- - - ")] + f"- {entries}"
    found = [(op.summary, op.listed_type) for op in read(".yaml", text)]
    assert found == [(replace(op, transpose="NT").summary, "bf16") for op in listed]


@seeded
@given(st.lists(gemms | convolutions(), min_size=1, max_size=4))
def test_a_json_listing_reads_back(read, ops):
    assert read(".json", json.dumps([op.to_dict() for op in ops])) == ops


@seeded
@given(
    st.text() | st.sampled_from(["\N{ROCKET}", "a\x85 b\u2028", "\x7f", "null", "<<", "\\"]),
    st.booleans(),
    st.sampled_from([None, "\t"]),
    st.sampled_from([".json", ".yaml"]),
)
def test_json_is_read_by_its_own_rules(read, label, ascii_only, indent, suffix):
    op = Gemm(label=label, m=1, n=2, k=3, alpha=1e-07)
    style = {"ensure_ascii": ascii_only, "indent": indent, "separators": (",", "\n:")}
    assert read(suffix, json.dumps([op.to_dict()], **style)) == [op]


def test_aliases_and_merge_keys(read):
    ops = read(
        ".yaml",
        """
        - &a {op: gemm, m: &size 8, n: *size, k: 1}
        - &b {n: 2, <<: *a, batch: 5}
        - {<<: [{k: 3}, *b, *a]}
        - *a
        """,
    )
    found = [(op.m, op.n, op.k, op.batch) for op in ops]
    assert found == [(8, 8, 1, 1), (8, 2, 1, 5), (8, 2, 3, 5), (8, 8, 1, 1)]


@pytest.mark.parametrize("suffix", SAMPLES)
@settings(seeded, max_examples=300)
@given(st.integers(0, 200), st.integers(0, 12), st.text("{}[]:,-#'\"\\\n\0 &*!|0ae.", max_size=4))
def test_a_damaged_file_is_read_or_refused_with_its_line(read, suffix, start, length, inserted):
    start %= len(SAMPLES[suffix])
    text = SAMPLES[suffix][:start] + inserted + SAMPLES[suffix][start + length :]
    try:
        outcome = all(op.flops > 0 for op in read(suffix, text))
    except hp.UsageError as error:
        outcome = f"cases{suffix}, line " in str(error) or "lists no operators" in str(error)
    assert outcome


@pytest.mark.parametrize("suffix", SAMPLES)
def test_a_bom_and_windows_line_ends_change_nothing(read, suffix):
    text = SAMPLES[suffix]
    assert read(suffix, "\ufeff" + text.replace("\n", "\r\n")) == read(suffix, text)


def test_defaults(read):
    (gemm,) = read(".txt", "rocblas-bench --batch_count 9")
    assert (gemm.summary, gemm.flops, gemm.listed_type) == ("128x128x128 NN", 2 * 128**3, "fp32")
    (op,) = read(".textproto", BENCHMARK.replace("pad: [1, 1]", "pad: 2 group_count: 0"))
    assert (op.flip, op.groups, op.pad, op.output) == (True, 1, (2, 0), (2, 6, 11, 7))
    assert op.flops == 2 * (2 * 6 * 11 * 7) * (4 * 3 * 3)


def test_each_test_is_merged_over_its_reference(read):
    text = f"""convolution_test {{ reference {{ {CONFIG} }}
      test {{ convolution {{ pad: [0, 2] }} input {{ format: TENSOR_NCHW }} }}
      test {{ all_algos: CONVOLUTION_BWD_DATA input {{ data_type: DATA_INT8 }} }}
      values_lower_bound: 0.5 values_upper_bound: 2 }}"""
    ops = read(".textproto", text)
    assert [(op.pad, op.layout, op.direction, op.algorithm) for op in ops] == [
        ((1, 1), "NHWC", "forward", "FWD_ALGO_FFT"),
        ((0, 2), "NCHW", "forward", "FWD_ALGO_FFT"),
        ((1, 1), "NHWC", "backward-data", "all"),
    ]
    assert [bool(op.unsupported) for op in ops] == [False, False, True]
    assert {op.values for op in ops} == {(0.5, 2)}


def test_everything_that_cudnn_is_told_is_read(read):
    text = f"""convolution_test {{ reference {{ {CONFIG} workspace_limit: 5 }}
      test {{ one_minus_alpha: 0.25 beta: 0.5 all_algos: CONVOLUTION_FWD
        convolution {{ math_type: TENSOR_OP_MATH compute_mode: DATA_HALF }}
        filter {{ format: TENSOR_NHWC }} output {{ format: TENSOR_NCHW }} }} }}"""
    ops = read(".textproto", text)
    names = "alpha beta math_type compute_type filter_layout output_layout workspace_limit"
    assert list(map(attrgetter(*names.split()), ops)) == [
        (1, 0, "DEFAULT_MATH", "fp32", "NCHW", None, None),
        (0.75, 0.5, "TENSOR_OP_MATH", "fp16", None, "NCHW", 5),
    ]
    assert read(".json", json.dumps([op.to_dict() for op in ops])) == ops


def test_a_rocblas_log_has_other_calls_letters_for_types_and_empty_options(read):
    log = """
    ./rocblas-bench -f gemv_strided_batched -r f32_r --transposeA N -m 64 -n 32 --incx 1
    ./rocblas-bench -f gemm -r H --transposeB T -m 8 -n 7 -k 6 --alpha -1
    ./rocblas-bench -f trsm -r f64_r --side L --uplo U --diag N -m 5 -n 5
    ./rocblas-bench -f gemm_batched_ex -m 3 -n 2 -k 1 --a_type f16_r --ldc --batch_count 32
    ./rocblas-bench -f axpy_ex -n 9 --alpha_type f32_r
    ./rocblas-bench -f gemm -r Z
    """
    assert [(op.name, op.listed_type, op.alpha) for op in read(".log", log)] == [
        ("line 3 8x7x6 NT", "fp16", -1),
        ("line 5 3x2x1 NN batch 32", "fp16", 1),
        ("line 7 128x128x128 NN", "complex", 1),
    ]


def test_a_hipblaslt_log(read):
    log = """
    hipblaslt-bench --api_method c -m 96 -n 32 -k 64 --lda 64 --stride_a 0  --alpha 1.000000 \\
      --beta 1.000000 --transA T --transB N --batch_count 4 --scaleA 0 --scaleB 0 --scaleC \\
      --a_type bf16_r --scale_type f32_r --bias_type f32_r --algo_method index \\
      --solution_index -1 --activation_type none --flush --any_stride --rotating 0 --iters 0
    hipblaslt-bench -m 5 --bias_vector --bias_source d --a_type f8_fnuz_r -v
    hipblaslt-bench --grouped_gemm -m 1 -n 2 -k 3 -m 4 -n 5 -k 6 --transB T
    """
    assert [(op.name, op.listed_type, op.beta, len(op.notes)) for op in read(".log", log)] == [
        ("line 2 96x32x64 TN batch 4", "bf16", 1, 0),
        ("line 6 5x128x128 NN", "fp8", 0, 1),
        ("line 7 1x2x3 NT", "fp16", 0, 1),
        ("line 7 4x5x6 NT", "fp16", 0, 1),
    ]


def test_a_command_is_never_run(read, tmp_path):
    assert len(read(".sh", f"echo hello > {tmp_path}/made\n{BENCH}")) == 1
    assert not (tmp_path / "made").exists()


MALFORMED = [
    (".txt", BENCH + BENCH.replace("-m 3", "-m 3.5"), "line 2: -m must be a whole number"),
    (".txt", BENCH.replace("-k 5", "-k 0"), "line 1: k must be from 1"),
    (".txt", BENCH.replace("transposeA", "transposA"), "line 1: '--transposA' is not an option"),
    (".txt", BENCH.replace("gemm", "gem"), "line 1: Unknown function 'gem'"),
    (".txt", BENCH.replace("-m 3", "-m 3 4"), "line 1: '4' is the value of no option"),
    (".txt", BENCH.replace("-m 3", "-m"), "line 1: -m has no value"),
    (".txt", BENCH.strip() + " --alpha", "line 1: --alpha has no value"),
    (".txt", BENCH.strip() + " && " + BENCH, "line 1: there are two commands"),
    (".txt", "\n\nm,n,k\n", "line 3: 'm,n,k' is not a rocblas-bench or hipblaslt"),
    (".txt", "# nothing\n", "lists no operators"),
    (".txt", "x" * 20_001, "line 1: the command is over the limit"),
    (".txt", "#" * 8_000_001, "over the limit of 8,000,000 characters"),
    (".textproto", BENCHMARK.replace("pad", "padding"), 'line 4: .* no field named "padding"'),
    (".textproto", BENCHMARK.replace("FFT", "FAST"), "line 5: .* no value named"),
    (".textproto", BENCHMARK[:-2], "line 5: Expected"),
    (".textproto", BENCHMARK + BENCHMARK.replace("6, 4", "6, 3"), "line 7: The filter .* not fit"),
    (".textproto", BENCHMARK.replace("3, 3", "3, 12"), "line 1: The filter .* is larger"),
    (".textproto", BENCHMARK[:-2] + "output { dimension: 7 } }", r"line 1: .* give \[2, 6, 9, 9"),
    (".yaml", TENSILE.replace("2, 5]", "2]"), "line 8: an entry must start with"),
    (".yaml", TENSILE.replace("DataType", "Type"), "line 5: the problem type has no DataType"),
    (".yaml", TENSILE[: TENSILE.index("- []")], "line 5: the file ends after 5 items"),
    (".yaml", OWN + OWN.replace("k:", "depth:"), "line 2: Unknown key 'depth'"),
    (".yaml", PINNED % "algorithm: BWD_DATA_ALGO_0", "line 1: Unknown forward algorithm"),
    (".yaml", PINNED % "math_type: FAST", "line 1: Unknown math_type"),
    (".yaml", PINNED % "output_layout: CHWN", "line 1: Unknown layout"),
    (".textproto", BENCHMARK[:-2] + "beta: nan }", "line 1: alpha and beta must be finite"),
    (".yaml", OWN.replace(", k: 5", ""), "line 1: a gemm needs k"),
    (".yaml", OWN.replace("n:", "m:"), "line 1: a key is given twice"),
    (".yaml", "[" * 100_000, "line 1: .*(nesting depth|20 levels)"),
    (".yaml", OWN + "- {<<: 3}", "line 2: the merge key << takes a mapping"),
    (".yaml", "- &a {<<: *a}", "line 1: no whole value above is &a"),
    (".yaml", OWN + "---\n" + OWN, "line 3: a second document"),
    (".yaml", f"- &a [{'x,' * 1000}]\n" + "- *a\n" * 2000, "line 1000: .* with aliases written"),
    (".yaml", f"- &a {'x' * 10**6}\n" + "- *a\n" * 9, "line 9: .* with aliases written out"),
    (".json", "[" * 100_000, "line 1: .*20 levels"),
    (".json", '[\n{"op": "gemm" "m": 1}]', "line 2: this is not valid JSON"),
    (".json", '[\n{"label": "\\ud83d"}]', "line 2: this is half of a UTF-16 surrogate pair"),
    (".json", '[\n\n{"op": "gemm", "m": 1, "m": 2}]', "line 3: a key is given twice"),
]


@pytest.mark.parametrize(("suffix", "text", "message"), MALFORMED, ids=[m for *_, m in MALFORMED])
def test_a_malformed_file_gets_its_line_and_cause(read, suffix, text, message):
    with pytest.raises(hp.UsageError, match=message):
        read(suffix, text)


def test_listing_does_not_import_torch(tmp_path):
    (tmp_path / "sizes.txt").write_text(BENCH)
    script = (
        "import sys; from halfproof.cli import main; "
        "sys.exit(main(['ops', 'sizes.txt', '--list', '--json']) or 'torch' in sys.modules)"
    )
    listing = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert listing.returncode == 0
    (entry,) = json.loads(listing.stdout)
    assert (entry["op"], entry["label"], entry["flops"]) == ("gemm", "line 1", 120)


@pytest.mark.parametrize(
    ("name", "count", "last"),
    [
        ("sgemm_dlrm.txt", 27, "1024x200x560 TN"),
        ("bf16_dlrm.txt", 23, "1024x200x560 TN"),
        ("sgemm_bert2.txt", 78, "768x512x3072 NN"),
        ("sgemm_phantom.txt", 289, "17152x8976x256 TN"),
        ("sgemm_winograd.txt", 341, "448x384x128 NT batch 64"),
        ("vega20_Cijk_Alik_Bljk_HB.yaml", 790, "64x64x3136 TN"),
        ("hip_Cijk_Alik_Bljk_BBH.yaml", 74, "127x127x64 TN batch 2"),
        ("cudnn_benchmarks.textproto", 18, "512x3072x3x3 by 1x3072x32x32 pad 29x29"),
        ("cudnn_tests.textproto", 33, "forward NCHW 1x1x16x16 by 1x1x5x5 pad 2x2"),
    ],
)
def test_the_public_files(shared_data, name, count, last):
    ops = hp.read_ops(shared_data / "op-cases" / name)
    assert len(ops) == count
    assert ops[-1].summary.endswith(last)


def test_the_suites_lists_hold_the_public_shapes(shared_data, pytestconfig):
    def shapes(*paths):
        return [
            (op.summary, getattr(op, "algorithm", None)) for p in paths for op in hp.read_ops(p)
        ]

    ours, theirs = pytestconfig.rootpath / "datasets", shared_data / "op-cases"
    assert shapes(ours / "convolutions.yaml") == shapes(theirs / "cudnn_benchmarks.textproto")
    assert set(shapes(ours / "gemms.yaml")) <= set(shapes(*theirs.glob("sgemm_*.txt")))
