"""Our parsers on mutated input: each gives a result or one of gemmforge's errors, and never another exception."""

import functools
import json
import random
import re
import warnings
from pathlib import Path

import pytest

import gemmforge
from gemmforge import registry, workloads
from gemmforge.bench import shapes
from gemmforge.core import planner
from gemmforge.core.problem import NOTHING
from gemmforge.core.strategy import Strategy, parse_wishes
from gemmforge.runtime import launcher, manifest, options, winners
from gemmforge_amd_common.listing import program
from gemmforge_conformance import gaps
from gemmforge_intel_xe.reader import zebin
from gemmforge_nvidia_hopper.emulator import parse

TESTS = Path(__file__).parents[1]
ODD = [
    "",
    "0",
    "-1",
    "08",
    "0x",
    "1e999",
    "nan",
    "9" * 12,
    "9" * 5000,
    "²",
    "٣",
    "\0",
    "\ufeff",
    "\n",
    "\\\n",
    "x" * 300,
]
ODD += [*"\"'{}[]()<>,;:|=#@%$*./_+- \t~", "null", "1x1", "--batch=", "[]"]
PAYLOAD = '*/"\n#error injected'


@pytest.fixture
def rounds(request):
    return lambda count: range(count * (25 if request.config.getoption("gemmforge_full") else 1))


def mutated(text, seed):
    """With a few words dropped, repeated, swapped for others or for odd ones; or cut short."""
    draw, words = random.Random(seed), re.findall(r"\d+|[A-Za-z]+|.", text, re.DOTALL)
    for _ in range(draw.choice((1, 1, 2, 5))):
        at = draw.randrange(len(words))
        words[at] = draw.choice(["", words[at] * 2, draw.choice(words), draw.choice(ODD), words[at] + draw.choice(ODD)])
    return "".join(words[: draw.randrange(len(words))] if draw.random() < 0.1 else words)


def survives(read, inputs):
    """Some inputs have to be read and some refused, or the mutations would show little."""
    outcomes = set()
    for each in inputs:
        try:
            outcomes.add(read(each) is not False)
        except gemmforge.Error as error:
            assert str(error)
            outcomes.add(False)
        except Exception as error:
            error.add_note(f"on {each!r:.3000}")
            raise
    assert outcomes == {True, False}


def through(path, read):
    return lambda text: path.write_text(text, "utf-8") and read(path)


SAMPLES = [path for path in sorted((TESTS / "library" / "samples").iterdir()) if "expected" not in path.name]


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_workloads(sample, rounds, tmp_path):
    def read(path):
        found = workloads.read(path, workloads.Workload())
        assert all(min(row[:4]) > 0 and re.fullmatch(r"[a-z0-9_]+", "".join(row[4:])) for row in found.rows())
        assert found.features().keys() == found.rows().keys()
        return not found.unread_lines

    survives(through(tmp_path / sample.name, read), (mutated(sample.read_text(), seed) for seed in rounds(50)))


def test_lists_of_shapes(rounds, tmp_path):
    text = "".join(shapes.DEFAULT.read_text().splitlines(True)[:6])
    survives(through(tmp_path / "shapes.csv", shapes.read), (mutated(text, seed) for seed in rounds(80)))


def test_a_strategy_that_is_read_is_written_the_same(rounds):
    whole = Strategy((256, 128, 64), (2, 2), "mfma.16x16x32")

    def read(text):
        strategy = Strategy(**parse_wishes(str(whole)) | parse_wishes(text))
        assert Strategy(**parse_wishes(str(strategy))) == strategy

    survives(read, (mutated(str(whole), seed) for seed in rounds(300)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("dtype", "torch.bfloat16,u4"),
        ("shape", "33 x 4096x77"),
        ("scales", "none,1x128:f16:u8:c"),
        ("epilogue", "bias,gelu,out_scale:row,amax"),
        ("layout", " rcr "),
    ],
)
def test_the_words_of_a_problem(name, text, rounds):
    survives(lambda x: options.problem(**{"dtype": "bf16,u4", name: x}), (mutated(text, seed) for seed in rounds(100)))


def test_a_damaged_line_of_a_tuning_file_costs_no_other(rounds, tmp_path):
    *_, kept, line = (TESTS / "tuning" / "version_1.jsonl").read_text().splitlines()
    line = line.replace('"layout"', '"batch": "8:2", "scales": "1x128:f32:none:c,none", "layout"')
    wanted, _ = winners._winner(kept, "")

    def read(path):
        with warnings.catch_warnings(record=True, action="always") as told:
            found = winners.read.__wrapped__(path)
        assert wanted in found
        assert all(winner.facts and winner.wishes is not None for chips in found.values() for winner in chips.values())
        return not told

    survives(through(tmp_path / "file", read), (f"{mutated(line, seed)}\n{kept}" for seed in rounds(300)))


def test_gaps(rounds, tmp_path):
    def read(path):
        assert all(gap.reason is not None and not gaps.holds("\0", f"{gap.text}!") for gap in gaps.read(str(path)))

    text = "# known\n/prefetch=2/k-tail  hangs\nbf16*/wide # too slow\n"
    survives(through(tmp_path / "gaps.txt", read), (mutated(text, seed) for seed in rounds(100)))


@pytest.fixture
def saved(interpreter, tmp_path):
    """With text in as many places as a manifest has."""
    return gemmforge.generate("toy", dtype="f16", epilogue=["bias", lambda x, y: x + y], inputs="f32:n", batch=2).save(
        tmp_path
    )


def test_a_damaged_manifest_is_refused_or_reads_as_it_was(saved, rounds):
    kernel, text = gemmforge.load(saved), saved.read_text()

    def read(path):
        assert gemmforge.load(path) == kernel

    survives(through(saved, read), [text, *(mutated(text, seed) for seed in rounds(40))])


def places(data):
    """Each list or object in the JSON, with each of its keys."""
    for key in data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ():
        yield data, key
        yield from places(data[key])


def test_a_manifest_with_a_forged_checksum_puts_no_text_into_the_launcher(saved, rounds):
    text, draw = saved.read_text(), random.Random(0)

    def forged(pick, value):
        data = json.loads(text)
        holder, key = pick(list(places(data)))
        holder[key] = value
        return json.dumps(data | {"sha256": manifest._plan_digest(data)})

    def read(path):
        kernel = gemmforge.load(path)
        assert "#error" not in "".join([kernel.name, *launcher.files(kernel.built, "gemm").values()])

    every = list(places(json.loads(text)))
    texts = {(key, holder[key]): at for at, (holder, key) in enumerate(every) if isinstance(holder[key], str)}
    named = [at for (key, value), at in texts.items() if key != "name" or value == "toy"]
    values = [None, -1, 10**30, 1e999, "", [], {}, [[]], PAYLOAD]
    survives(through(saved, read), (forged(lambda found, at=at: found[at], PAYLOAD) for at in named))
    survives(through(saved, read), (forged(draw.choice, draw.choice(values)) for _ in rounds(40)))


@functools.cache
def module(arch):
    backend, problem = registry.backend(arch), options.problem("f16", shape="16x16x16")
    build = functools.partial(planner.build_entry, backend, problem, NOTHING)
    return planner.first_built(backend, problem, NOTHING, {}, build).module


def line_by_line(text, seeds):
    """Single lines, as a whole listing takes too long to read."""
    lines = [line for line in text.splitlines() if line.strip()]
    return (mutated(lines[random.Random(seed).randrange(len(lines))], seed) for seed in seeds)


@pytest.mark.parametrize("arch", ["gfx950", "gfx1250"])
def test_amd_listings(arch, rounds):
    listing = "k:\ns_set_vgpr_msb 0\n{}\ns_endpgm\n.amdhsa_kernel k\n" if arch == "gfx1250" else "{}\ns_endpgm"
    survives(lambda line: program.read(listing.format(line), arch), line_by_line(module(arch).assembly, rounds(600)))


def test_ptx(rounds):
    head, _, body = module("sm90").assembly.partition("\n{\n")
    name = re.search(r"\.entry (\w+)", head)[1]
    texts = [f".entry {name}()\n{{\n{line}\n}}" for line in line_by_line(body, rounds(600))]
    texts += [f"{mutated(head, seed)}\n{{\nret;\n}}" for seed in rounds(100)]
    survives(lambda text: parse.parse(text, name), texts)


def test_zebins(rounds):
    binary = module("xe2").binary
    (kernel, *_) = zebin.read(binary).values()
    code = range(kernel.position, kernel.position + len(kernel.code))
    others = [at for at in range(len(binary)) if at not in code]

    def damaged(seed, data, where):
        draw, data = random.Random(seed), bytearray(data)
        for at in draw.sample(where, draw.choice((1, 4))):
            data[at] = draw.choice((0, 255, draw.randrange(256), data[at] ^ 1 << draw.randrange(8)))
        return bytes(data[: draw.randrange(len(data))] if draw.random() < 0.1 and len(data) > zebin.WORD else data)

    def word(seed):
        return damaged(seed, kernel.code[seed * zebin.WORD % len(code) :][: zebin.WORD], range(zebin.WORD))

    survives(
        lambda data: [x.entries for x in zebin.read(data).values()], (damaged(x, binary, others) for x in rounds(30))
    )
    survives(lambda data: zebin.decode(data, kernel.chip), map(word, rounds(600)))
