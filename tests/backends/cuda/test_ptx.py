"""The PTX reader and guard, against the real NVRTC and nvJitLink. Nothing here runs a kernel.

A kernel in corpus/ has a line `// expect NAME: VERDICT`: plain, screened, or words from its reason to be unguarded.
"""

import functools
import graphlib
import random
import re
import struct
from importlib import metadata
from pathlib import Path

import pytest
from cuda.bindings import nvjitlink, nvrtc

from arenad.server.backends.cuda.ptx.guarding import CONTROL, control_block, guard
from arenad.server.backends.cuda.ptx.reading import Param, Unreadable, Variable, read

CORPUS = {path.stem: path.read_text() for path in sorted((Path(__file__).parent / "corpus").glob("*.cu"))}
HEADER = ".version 7.0\n.target sm_75\n.address_size 64\n"
LOOP = ".reg .pred p; top: @p bra top;"
WHEN_DEBUGGING = {"unrolled": "screened", "fragments": "it is a debug build"}


@functools.cache
def compiled(name, architecture="80", option="-DPLAIN"):
    include = metadata.distribution("nvidia-cuda-runtime").locate_file("nvidia/cu13/include")
    options = [each.encode() for each in (f"-arch=compute_{architecture}", f"-I{include}", f"-I{include}/cccl", option)]
    _, program = nvrtc.nvrtcCreateProgram(CORPUS[name].encode(), f"{name}.cu".encode(), 0, [], [])
    try:
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert not failed, log.decode()
        text = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, text)
        return text.decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def assembled(text, architecture="75"):
    """The registers that each kernel uses."""
    options = [f"-arch=sm_{architecture}", "-verbose", "-no-cache"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text.encode() + b"\0", len(text.encode()) + 1, "test")
        nvjitlink.complete(linker)
        log = bytearray(nvjitlink.get_info_log_size(linker))
        nvjitlink.get_info_log(linker, log)
    except nvjitlink.nvJitLinkError:
        log = bytearray(nvjitlink.get_error_log_size(linker))
        nvjitlink.get_error_log(linker, log)
        pytest.fail(log.decode())
    finally:
        nvjitlink.destroy(linker)
    return {name: int(count) for name, count in re.findall(r"for '(.+)':\n.*used (\d+) registers", log.decode())}


def kernel(body, name="k", settings=""):
    return f".visible .entry {name}() {settings} {{ {body} }}\n"


def verdict(guarded, name="k"):
    assert not (name in guarded.screened and name in guarded.unguarded)
    return "screened" if name in guarded.screened else guarded.unguarded.get(name, "plain")


def guarded_text(text, **registers):
    return guard(read(text), registers).text


# A second reading of the control flow, which shares no code with the product's and follows every edge.


def statements(text):
    """For each function, its labels and instructions, each with the braces that it is inside."""
    text = re.sub(r'"[^"\n]*"|//.*|/\*[\s\S]*?\*/|^\s*\.(loc|file)\s.*', "", text, flags=re.MULTILINE)
    functions = {}
    for head in re.finditer(r"\.(?:entry|func)\s*(?:\([^)]*\))?\s*([\w$]+)[^{;]*\{", text):
        found, scope = functions.setdefault(head[1], []), (0,)
        for token in re.compile(r"[{}]|[\w$]+\s*:(?!:)|[^\s;][^;]*;").finditer(text, head.end()):
            if token[0] == "{":
                scope += (token.start(),)
            elif token[0] != "}":
                found.append((" ".join(token[0].split()), scope))
            elif not (scope := scope[:-1]):
                break
    return functions


def successors(body):
    labels = {(text.rstrip(": "), scope): at for at, (text, scope) in enumerate(body) if text.endswith(":")}

    def find(label, scope):
        return labels[label, scope] if (label, scope) in labels or not scope else find(label, scope[:-1])

    for at, (text, scope) in enumerate(body):
        words = re.findall(r"[^\s,;]+", text)
        opcode = words[text.startswith("@")].split(".")[0]
        after = [at + 1] if text.startswith("@") or opcode not in ("bra", "brx", "ret", "exit") else []
        if opcode == "bra":
            after.append(find(words[-1], scope))
        elif opcode == "brx":
            table, where = body[find(words[-1], scope) + 1]
            after += [find(label, where) for label in re.findall(r"[^\s,;]+", table)[1:]]
        yield after


def has_unpolled_cycle(text, entry):
    """Polls are cut out of the graph of all statements that the kernel can reach. What is left must have no cycle."""
    functions, graph, waiting, seen = statements(text), {}, [entry], {entry}
    while waiting:
        name = waiting.pop()
        body = functions[name]
        for at, after in enumerate(successors(body)):
            statement = body[at][0]
            if called := re.match(r"(?:@\S+ )?call\S* (?:\(.*?\) ?, ?)?([\w$]+)", statement):
                targets = {called[1]} & functions.keys()
                waiting += targets - seen
                seen |= targets
            else:
                targets = set()
            if statement == "setp.gt.s32 %arenad_going, %arenad_fuel, 0;":
                assert re.fullmatch(r"sub\.s32 (%arenad_fuel, ){2}[1-9]\d*;|mov\.s32 %arenad_fuel, 0;", body[at - 1][0])
            elif statement != "@%arenad_p exit;":
                graph[name, at] = [(name, each) for each in after] + [(target, 0) for target in targets]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError:
        return True
    return False


def builds():
    for name, source in CORPUS.items():
        needs = match[1] if (match := re.search(r"// needs: (\w+)", source)) else "75"
        usual = [each for each in ("75", "80", "86", "90", "90a", "100", "120") if needs in ("75", "80")]
        architectures = usual[usual.index(needs) :] if usual else [needs]
        quick = "80" if usual else needs
        for architecture in architectures:
            for option in ("-DPLAIN", "-lineinfo", "-G"):
                if option == "-DPLAIN" or architecture in (quick, "120"):
                    is_quick = architecture == quick and (option == "-DPLAIN" or name in ("calls", "assembly"))
                    yield pytest.param(name, architecture, option, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("name", "architecture", "option"), list(builds()))
def test_corpus_gets_its_verdicts_and_assembles_within_its_registers(name, architecture, option):
    text = compiled(name, architecture, option)
    program, plain = read(text), assembled(text, architecture)
    guarded = guard(program, plain)
    expected = dict(re.findall(r"// expect (\w+): (.*)", CORPUS[name]))
    if option == "-G":
        expected |= {entry: words for entry, words in WHEN_DEBUGGING.items() if entry in expected}
    assert program.entries.keys() == expected.keys() == plain.keys()
    used = assembled(guarded.text, architecture)
    for entry, words in expected.items():
        assert words in verdict(guarded, entry), entry
        if words == "plain":
            assert not has_unpolled_cycle(text, entry), entry
        elif words == "screened":
            assert has_unpolled_cycle(text, entry), entry
            assert not has_unpolled_cycle(guarded.text, entry), entry
            least = 64 if entry == "doubles" or option == "-G" else 32
            assert used[entry] <= max(least, (plain[entry] + 7) // 8 * 8), entry


@pytest.mark.parametrize("name", ["loops", "cooperation", "calls", "assembly"])
def test_the_kernels_own_statements_are_kept_in_order(name):
    text = compiled(name)
    program = read(text)
    guarded = guard(program, {})

    def own(body):
        called = (re.sub(r"^(call.*?)(\$arenad_|_Z|__internal)\w+", r"\1f", each) for each, _ in body)
        return [each for each in called if "arenad_" not in each]

    before, after = statements(text), statements(guarded.text)
    for function, body in after.items():
        if function in guarded.screened:
            assert own(body) == own(before[function])
        elif function in before:
            assert [each for each, _ in body] == [each for each, _ in before[function]]
        else:
            assert own(body) in map(own, before.values())


def test_parameters_variables_and_externals_are_read():
    program = read(compiled("state") + "\0")
    assert program.target == "sm_80"
    assert [(each.size, each.array) for each in program.entries["filtered"]] == [
        (8, False),
        (16, True),
        (2, True),
        (1, False),
        (8, False),
    ]
    assert {Variable("weights", 20, True), Variable("visits", 24, False)} <= set(program.variables)
    assert read(compiled("calls")).externals == {"vprintf", "__assertfail", "malloc"}


HAND_WRITTEN = """/* .entry decoy() { */ .version 7.8 .target sm_80, texmode_independent .address_size 64
.file 1 "C:\\\\a;b//c{.cu", 17, 4
.extern .shared .align 16 .b8 scratch[];
.visible .global .v4 .f32 a, b[0x2][010];
.const .u16 table[][2] = {{1, 2}, {3, 4}, {5, 6}}; .weak .global .f16x2 pair;
.func (.reg .b32 out) count(.reg .b32 n) { .reg .pred p; L: sub.u32 n, n, 1; setp.ne.u32 p, n, 0; @p bra L; ret; }
.entry bare { ret; }
.visible .entry k(.param .u64 .ptr .global .align 1 x, // one, two)
    .param.f32 y, .param .align 8 .b8 z[3]) .reqntid 128, 1, 1 .pragma "nounroll"; .maxnreg 100
{ .reg .pred p<2>; .reg .b32 r; .loc 1 2 3 top: mov.u32 r, %tid.x; setp.eq.u32 p0, r, 0;
    { @!p0 bra top; add.u32 r, r, 1; top: } call (r), count, (r);
    bar .sync 0; @ p0 bra
    top; }
.section .debug_str { $L__info_string0: .b8 107, 0 }
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_hand_written_ptx_is_read_and_guarded(newline):
    text = HAND_WRITTEN.replace("\n", newline)
    program = read(text)
    assert (program.version, program.target) == ((7, 8), "sm_80")
    assert program.entries == {
        "bare": (),
        "k": (Param("u64", 8, False, True), Param("f32", 4, False, False), Param("b8", 3, True, False)),
    }
    assert program.variables == (
        Variable("a", 16, False),
        Variable("b", 256, False),
        Variable("table", 12, True),
        Variable("pair", 4, False),
    )
    guarded = guard(program, assembled(text, "80"))
    assert (guarded.screened, guarded.unguarded) == ({"k"}, {})
    assert assembled(guarded.text, "80").keys() == {"bare", "k"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "line 1 of the PTX: expected the .version directive, but found the end"),
        ("__global__ void k() {}", "but found '__global__"),
        (".version 8.0 .target debug", "no architecture"),
        (HEADER + ".entry k() { ret;", "line 4 of the PTX: expected a statement"),
        (HEADER + "\n/* open", "line 5 of the PTX: a comment or string is never closed"),
        (HEADER + ".global .u32 a[x];", "'x' is not a whole number"),
        (HEADER + ".entry k(.param .q7 a) {}", "one known type"),
        (HEADER + kernel("") * 2, "k is defined twice"),
    ],
)
def test_unreadable_text_is_refused_with_its_line_and_cause(text, words):
    with pytest.raises(Unreadable, match=re.escape(words)):
        read(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (".version 7.0 .target sm_75 " + kernel(LOOP), "32-bit addresses"),
        (".version 3.0 .target sm_20 .address_size 64 " + kernel(LOOP), "no timer"),
        (".version 6.0 .target sm_70 .address_size 64 " + kernel(LOOP + "wmma.load.a.sync x;"), "before 6.2"),
        (HEADER + f".global .u32 {CONTROL};" + kernel(LOOP), "a name that the guard needs"),
        (HEADER + f"// {CONTROL}\n.global .u32 {CONTROL}2;" + kernel(LOOP), "screened"),
        (HEADER + kernel(LOOP + "teleport.far.b32 r;"), "it uses teleport.far, which is not safe to leave half way"),
        (HEADER + kernel(LOOP + "ld.shared::cluster.u32 r, [r];"), "it uses ld.shared::cluster"),
        (HEADER + kernel(LOOP + "bar.sync r;"), "named or counted"),
        (HEADER + kernel(LOOP + "bar.red.or.pred p, 0, 64, p;"), "named or counted"),
        (HEADER + kernel(LOOP + "barrier.cta.red.popc.aligned.u32 r, 0, !p;"), "screened"),
        (HEADER + kernel(".novel top: bra top;"), "the directive .novel"),
        (HEADER + kernel("{ inner: ret; } bra inner;"), "it jumps to inner"),
        (HEADER + kernel("a: b0: b1: t: .branchtargets b<2>; brx.idx r, t;"), "screened"),
        (HEADER + ".extern .func cudaLaunchDevice();" + kernel("call cudaLaunchDevice;"), "it calls cudaLaunchDevice"),
        (HEADER + f".func f() {{ {LOOP} }} .func g(); .alias g, f;" + kernel("call g;"), "screened"),
        (HEADER + ".global .texref image;" + kernel(LOOP + "txq.width.b32 r, [image];"), "outside the module"),
        (
            HEADER
            + ".global .attribute(.managed) .u32 m; .global .u64 to_m = generic(m);"
            + kernel(LOOP + "ld.global.u64 r, [to_m];"),
            "the managed variable m",
        ),
    ],
)
def test_verdicts_on_what_nvrtc_does_not_write(text, words):
    guarded = guard(read(text), {})
    assert words in verdict(guarded)
    assert bool(guarded.text) == (words == "screened")


def test_the_guard_needs_nothing_newer_than_the_oldest_ptx_it_accepts():
    text = ".version 3.1 .target sm_30 .address_size 64 " + kernel(LOOP + "bar.sync 0;")
    assert "k" in assembled(guarded_text(text))


@pytest.mark.parametrize(
    ("used", "settings", "cap"),
    [
        (10, "", 32),
        (40, "", 40),
        (41, ".maxnreg 44", 48),
        (250, "", 255),
        (60, ".maxntid 1024 .maxnreg 200", 64),
        (70, ".reqntid 128 .minnctapersm 4", 72),
        (None, "", 64),
        (None, ".maxnreg 200", 64),
        (None, ".maxntid 256", None),
    ],
)
def test_registers_are_capped_at_the_plain_kernels_granule(used, settings, cap):
    text = guarded_text(HEADER + kernel(LOOP, settings=settings), **({"k": used} if used else {}))
    assert re.findall(r"\.maxnreg (\d+)", text) == ([str(cap)] if cap else [])
    assert "k" in assembled(text)


def before_exits(corpus, function):
    """What comes before each of the guard's exits, in a function and then in those that it calls."""
    functions = statements(guarded_text(compiled(corpus)))
    body = [text for text, _ in functions[function]]
    found = [body[at - 1] for at, text in enumerate(body) if text == "@%arenad_p exit;"]
    callees = re.findall(r"\$arenad_\d+_\d+", " ".join(body))
    return found + [each for callee in callees for each in before_exits(corpus, callee)]


def test_threads_leave_in_the_way_their_instructions_demand():
    together = "setp.eq.u32 %arenad_p, %arenad_word, 0xffffffff;"
    assert set(before_exits("tensor", "fragments")) == {together}
    assert before_exits("tensor", "matrix_root") == [together] * 2
    assert [each == together for each in before_exits("tensor", "scalar_root")] == [False] * 2
    at_entry, *in_loops = before_exits("copies", "pipelined")
    assert at_entry == "bar.red.or.pred %arenad_p, 0, %arenad_p;"
    assert set(in_loops) == {"@%arenad_p cp.async.wait_all;"}


@pytest.mark.parametrize("registers", [{}, {"outer": 56}])
def test_a_debug_build_with_calls_is_unguarded_without_registers_to_spare(registers):
    assert "it is a debug build" in verdict(guard(read(compiled("calls", "80", "-G")), registers), "outer")


@pytest.mark.parametrize(
    ("step", "fewest", "most"),
    [
        ("add.u32 r, r, 1;", 1000, 10000),
        ("call flat;", 1000, 10000),
        ("ld.global.u32 r, [a];", 100, 1000),
        ("atom.global.add.u32 r, [a], 1;", 10, 100),
        ("call looping;", 2, 10),
        ("call nesting;", 0, 1),
        ("nanosleep.u32 1000000;", 0, 1),
    ],
)
def test_slower_loops_poll_after_fewer_turns(step, fewest, most):
    callees = f".func flat() {{ ret; }} .func looping() {{ {LOOP} }} .func nesting() {{ call looping; }}"
    text = guarded_text(HEADER + callees + kernel(f"top: {step} bra top;")).partition(".entry")[2]
    tank, *emptied = map(int, re.findall(r"mov.s32 %arenad_fuel, (\d+)", text))
    burnt = sum(map(int, re.findall(r"sub.s32 %arenad_fuel, %arenad_fuel, (\d+)", text)))
    assert fewest <= (1 if emptied else tank / burnt) <= most


def test_the_control_block_fills_the_variable_and_clears_all_but_the_address():
    (variable,) = read(guarded_text(HEADER + kernel(LOOP))).variables
    assert variable.name == CONTROL
    assert control_block(0x7F12_3456_7000) == struct.pack("<Q", 0x7F12_3456_7000).ljust(variable.size, b"\0")


@pytest.mark.parametrize("seed", range(20))
def test_every_cycle_of_a_random_program_is_polled(seed):
    rng = random.Random(seed)

    def block(labels, depth):
        own = rng.sample("abcdef", rng.randint(1, 3))
        labels = sorted({*labels, *own})
        parts = [f"{label}:" for label in own]
        for _ in range(rng.randint(1, 4)):
            table = f"t{rng.getrandbits(48)}"
            choices = [
                f"{rng.choice(['@p', ''])} bra {rng.choice(labels)};",
                f"{table}: .branchtargets {', '.join(rng.choices(labels, k=2))}; brx.idx r, {table};",
                f"call f{rng.randrange(4)};",
                block(labels, depth - 1) if depth else "ret;",
            ]
            parts.append(rng.choice(choices))
        rng.shuffle(parts)
        return f"{{ {' '.join(parts)} }}"

    for _ in range(10):
        text = HEADER + "".join(f".func f{i}() {block([], i % 3)}\n" for i in range(4)) + kernel(block([], 2))
        guarded = guard(read(text), {})
        assert not guarded.unguarded
        assert not has_unpolled_cycle(guarded.text or text, "k"), text


@pytest.mark.parametrize("seed", range(5))
def test_mangled_text_is_unreadable_or_gets_a_verdict(seed):
    rng = random.Random(seed)
    sources = [HAND_WRITTEN, HAND_WRITTEN, compiled("assembly"), compiled("calls")]
    scraps = [*'{}()[];:,."@!=<\\\0\n٣', "/*", "//", "9" * 5000, "bra ", "call ", "brx.idx ", ".entry ", ".alias k, k;"]
    outcomes = set()
    for _ in range(120):
        text = rng.choice(sources)
        for _ in range(rng.randint(1, 3)):
            at, other = rng.randrange(len(text)), rng.randrange(len(text))
            insert = rng.choice(["", rng.choice(scraps), text[other : other + rng.randrange(60)]])
            text = text[:at] + insert + text[at + rng.choice([0, 1, 8, 200]) :]
        try:
            program = read(text)
        except Unreadable:
            outcomes.add("unreadable")
            continue
        guarded = guard(program, {})
        outcomes.update(verdict(guarded, name) for name in program.entries)
        if guarded.text:
            assert read(guarded.text).entries == program.entries
    assert {"unreadable", "screened"} <= outcomes


# At these sizes, work that grew with the square of the text would outlast the test's time limit.
LARGE = {
    "loops": lambda: kernel("".join(f"l{i}: add.u32 r, r, 1;" for i in range(30_000)) + "@p bra l0;" * 30_000),
    "scopes": lambda: kernel("{ l: @p bra l; @p bra out;" * 20_000 + "}" * 20_000 + "out: ret;"),
    "calls": lambda: "".join(
        f".func f{i}() {{ call f{(i + 1) % 8000}; }}" + kernel("call f0;", f"k{i or ''}") for i in range(8000)
    ),
    "data": lambda: ".global .b8 a[] = {" + "1, " * 300_000 + "1};" + " " * 1_000_000 + kernel(LOOP),
}


@pytest.mark.parametrize("shape", LARGE)
def test_huge_and_deep_modules_are_guarded(shape):
    assert "k" in guard(read(HEADER + LARGE[shape]()), {}).screened


@pytest.mark.parametrize("scrap", ["/* ", '"\\', ".visible ", ".a ", "a ", "(", "[1]", " "])
@pytest.mark.parametrize("start", ["", ".global .u32 a", ".entry k() {", ".entry k(.param"])
def test_long_nonsense_is_refused(start, scrap):
    with pytest.raises(Unreadable):
        read(HEADER + start + scrap * 200_000 + "?")
