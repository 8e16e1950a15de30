"""Ways to include a header, which every back end must understand. Each gives V the value 3."""

import json

import numpy as np

from arenad.tuning.problems.problemfile import load_problem
from kernels import backend, launch, source_for

_RIGHT, _WRONG = "#define V 3\n", "#error the wrong header\n"
_QUOTE = "#define TEXT(x) #x\n#define QUOTE(x) TEXT(x)\n"
# The source's start, its options, and the files round it.
FORMS = {
    "has_include": (
        '#if __has_include(<v.h>) && !__has_include("w.h")\n#include <v.h>\n#endif',
        ["-Iinc"],
        {"inc/v.h": _RIGHT},
    ),
    "forced": ("", ["-include", "inc/v.h"], {"inc/v.h": '#include "../w.h"', "w.h": _RIGHT}),
    "macro": ('#define A "inc/v.h"\n#define B A\n#include B', [], {"inc/v.h": _RIGHT}),
    "macro in a header": (
        '#include "lib/u.h"',
        ["-DANGLED=<w.h>", "-Iinc"],
        {"lib/u.h": '#define H "v.h"\n#include H', "lib/v.h": "#include ANGLED", "v.h": _WRONG, "inc/w.h": _RIGHT},
    ),
    "macro of pieces": (_QUOTE + "#define N v\n#include QUOTE(inc/N.h)", [], {"inc/v.h": _RIGHT}),
    "isystem": ("#include <v.h>", ["-isystem", "inc"], {"inc/v.h": _RIGHT}),
    "iquote": (
        '#include "v.h"\n#include <w.h>',
        ["-Ib", "-iquote", "a"],
        {"a/v.h": _RIGHT, "b/v.h": _WRONG, "a/w.h": _WRONG, "b/w.h": ""},
    ),
    "idirafter": ("#include <v.h>", ["-idirafter", "inc"], {"inc/v.h": _RIGHT}),
    "include_next": ("#include <v.h>", ["-Ia", "-Ib"], {"a/v.h": "#include_next <v.h>", "b/v.h": _RIGHT}),
    "spaces": (
        '#include "v.h"\ntypedef WORD word;',
        '-I"my headers" -DWORD="unsigned int"',
        {"my headers/v.h": _RIGHT},
    ),
    "quotes in a list": ('#include "v.h"\ntypedef WORD word;', ['-I"a b"', "-DWORD=unsigned int"], {"a b/v.h": _RIGHT}),
    "names that are taken": (
        '#include "kernel.c"\n#include "kernel.cl"\n#include "kernel.cu"\n#include "stdint.h"\n'
        "#ifndef __OPENCL_VERSION__\n#undef long\n#include <stdint.h>\ntypedef int32_t word;\n#endif",
        [],
        {"kernel.c": "#define A 1", "kernel.cl": "#define B 1", "kernel.cu": "#define C 1"}
        | {"stdint.h": "#define V (A + B + C)"},
    ),
    "namesakes": (
        '#include "lib/u.h"',
        [],
        {"lib/u.h": '#include "../v.h"', "v.h": _RIGHT, "lib/v.h": _WRONG, "lib/lib/u.h": _WRONG},
    ),
}


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def value_of(session, source, **options):
    """What the kernel `k` writes."""
    out = session.alloc(1, np.int32)
    module = session.compile(source, **options)
    launch(session, module, "k", out)
    module.unload()
    return out.download()[0]


def run_form(client, device, folder, form):
    """The files are deleted before the compile, since this daemon could see them."""
    start, options, files = FORMS[form]
    name = {"cpu": "k.c", "opencl": "k.cl", "cuda": "k.cu"}[backend(device)]
    problem = {"kernel": {"file": name, "name": "k", "options": options}, "parameters": {"P": [0]}}
    problem |= {} if name == "k.c" else {"grid": [1], "block": [1]}
    source = source_for(device, f"{start}\nK(k)(G int *out) {{ *out = V; }}")
    write_files(folder, {name: source, "tune.json": json.dumps(problem), **files})
    code = load_problem(folder / "tune.json").launch.code
    for file in files:
        (folder / file).unlink()
    with client.session(device) as session:
        return value_of(session, code.source, options=code.options, headers=code.headers)
