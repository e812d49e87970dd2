"""`rocblas-bench` command lines, as scripts hold them and ROCBLAS_LAYER=2 logs them. Never run."""

import re
import reprlib
import shlex
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from halfproof.data.text import at_line, number, whole
from halfproof.errors import UsageError, require_one_of
from halfproof.operators.shapes import Gemm, Matmul

MAX_COMMAND = 4000

_PROGRAM = re.compile(r"(^|[/\\])rocblas-bench(\.exe)?$")
_REDIRECTION = re.compile(r"(\s2)?>|[|&;<]")  # what follows is the shell's, not the program's
_SHELL_COMMANDS = ("set", "export", "cd", "echo")
_FUNCTIONS = [f"gemm{a}{b}" for a in ("", "_batched", "_strided_batched") for b in ("", "_ex")]
_TYPES = {
    **{"s": "fp32", "f32_r": "fp32", "h": "fp16", "f16_r": "fp16", "bf16_r": "bf16"},
    **{"d": "fp64", "f64_r": "fp64", "i8_r": "int8"},
    **dict.fromkeys(("c", "z", "f32_c", "f64_c"), "complex"),
}
_DEFAULTS = {
    **{"-f": "gemm", "-r": "f32_r", "--a_type": "", "--transposeA": "N", "--transposeB": "N"},
    **{"-m": "128", "-n": "128", "-k": "128", "--batch": "1", "--alpha": "1", "--beta": "0"},
}
_SYNONYMS = {
    **{"--function": "-f", "--precision": "-r", "--batch_count": "--batch"},
    **{"--sizem": "-m", "--sizen": "-n", "--sizek": "-k"},
}
# Options that leave the shape alone. Any other is refused: it may be a mistyped one that matters.
_IGNORED = re.compile(
    r"-[ijv]|--(ld[a-d]|stride_[a-d]|([bcd]|compute)_type|(alpha|beta)i|(cold_)?iters|verify|algo"
    r"|solution_index|flags|device|initialization|workspace(_size)?|math_mode|api|rotating)"
)
_IGNORED_SWITCHES = re.compile(r"--(atomics_(not_)?allowed|outofplace|c_noalias_d|log_\w+)")


def read_bench_lines(path: Path, text: str) -> Iterator[Matmul]:
    for line, command in _commands(text):
        with at_line(path, line):
            if (arguments := _arguments(command)) is not None:
                yield _gemm(_options(arguments), label=f"line {line}")


def _commands(text: str) -> Iterator[tuple[int, str]]:
    """Joins lines that end in a backslash."""
    parts: list[str] = []
    for line, part in enumerate(map(str.strip, [*text.split("\n"), ""]), 1):
        if parts or (part and not part.startswith("#")):
            parts.append(part.removesuffix("\\"))
            if not part.endswith("\\"):
                yield line + 1 - len(parts), " ".join(parts)
                parts = []


def _arguments(command: str) -> list[str] | None:
    if len(command) > MAX_COMMAND:
        raise UsageError(f"the command is over the limit of {MAX_COMMAND:,} characters.")
    words = shlex.split(_REDIRECTION.sub(" ; ", command.replace("\\", "/")), comments=True)
    starts = [place for place, word in enumerate(words) if _PROGRAM.search(word)]
    if len(starts) > 1:
        raise UsageError("there are two commands. Give each its own line.")
    if starts:
        return list(takewhile(lambda word: word != ";", words[starts[0] + 1 :]))
    if words and words[0] not in _SHELL_COMMANDS:
        raise UsageError(
            f"{reprlib.repr(command)} is not a rocblas-bench command. Put # before a comment; "
            "name a file of another format .textproto or .yaml."
        )
    return None


def _options(arguments: list[str]) -> dict[str, str]:
    options = dict(_DEFAULTS)
    words = iter(arguments)
    for word in words:
        name, _, value = word.partition("=")
        name = _SYNONYMS.get(name, name)
        if _IGNORED_SWITCHES.fullmatch(name):
            continue
        if name not in options and not _IGNORED.fullmatch(name):
            raise UsageError(f"{reprlib.repr(word)} is not an option of a GEMM.")
        options[name] = value or next(words, "")
        if not options[name] or options[name].startswith("--"):
            raise UsageError(f"{word} has no value.")
        if name == "-f":
            require_one_of("function", options[name], _FUNCTIONS)
    return options


def _gemm(options: dict[str, str], label: str) -> Gemm:
    kind = options["--a_type"] or options["-r"]
    require_one_of("type", kind, _TYPES)
    transposes = [options[f"--transpose{side}"].upper() for side in "AB"]
    for transpose in transposes:
        require_one_of("transpose", transpose, ("N", "T", "C"))
    batch = whole("--batch", options["--batch"])
    is_float = _TYPES[kind] not in ("int8", "complex")
    return Gemm(
        label=label,
        listed_type=_TYPES[kind],
        unsupported=None if is_float else f"{_TYPES[kind]} products are not checked",
        m=whole("-m", options["-m"]),
        n=whole("-n", options["-n"]),
        k=whole("-k", options["-k"]),
        batch=batch if "batched" in options["-f"] else 1,
        transpose="".join(transposes).replace("C", "T"),
        alpha=number("--alpha", options["--alpha"]),
        beta=number("--beta", options["--beta"]),
    )
