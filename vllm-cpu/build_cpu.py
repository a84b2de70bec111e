"""Patches an unpacked vLLM 0.35.0 source release, and compiles a small kernel library for this CPU.

    python build_cpu.py SOURCE_FOLDER LIBRARY_FOLDER    with the Python of vLLM's environment

vLLM's own x86 build fetches oneDNN and triton-cpu from GitHub. For Arm and Power it also has a
model runner without Triton, and falls back on torch's `linear`. This script turns those on for x86,
and compiles only the kernels that a dense decoder needs. It edits no code for HTTP, scheduling,
sampling or the loading of weights.
"""

import os
import re
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

KERNELS = [
    *("utils", "cpu_isa", "activation", "layernorm", "pos_encoding"),
    *("sampling_kernels", "block_table", "input_batch"),
]
# vLLM's own flags for each of its libraries. It loads the best that the processor can run.
VECTOR_FLAGS = {
    "AVX2": ["-mavx2"],
    "AVX512": ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"],
}
vectors = "AVX512" if torch.cpu._is_avx512_supported() else "AVX2"
source = Path(sys.argv[1]).resolve()
library = Path(sys.argv[2]).resolve() / f"_C_{vectors}.abi3.so"
kernels = source / "csrc/cpu"
torch_folder = Path(torch.__file__).parent


def edit(path: str, old: str, new: str) -> None:
    text = (source / path).read_text()
    if text.count(old) != 1:
        sys.exit(f"{path}: expected exactly one {old!r}; is this vLLM 0.35.0?")
    (source / path).write_text(text.replace(old, new))


def patch() -> None:
    platform = "vllm/platforms/cpu.py"
    is_x86 = "cls.get_cpu_architecture() == CpuArchEnum.X86"
    edit(platform, f"if {is_x86} and not HAS_TRITON:", "if False:")
    edit(platform, f"not HAS_TRITON and {is_x86.replace('==', '!=')}", "not HAS_TRITON")
    # There is no library for AMX and bfloat16 instructions, whatever the host supports.
    edit(platform, " if torch.cpu._is_avx512_bf16_supported():", " if False:")
    # The optional Rust front end would send cargo to the network.
    edit("setup.py", "rust_extensions=rust_extensions,", "rust_extensions=[],")
    # Each head size adds to the time that attention takes to compile.
    generator = "csrc/cpu/generate_cpu_attn_dispatch.py"
    sizes = os.environ.get("HEAD_DIMS", "32, 64, 128")
    every_size = "32, 64, 96, 128, 160, 192, 224, 256, 512"
    edit(generator, f"HEAD_DIMS_32 = [{every_size}]", f"HEAD_DIMS_32 = [{sizes}]")
    edit(generator, "HEAD_DIMS_16 = [48, 80, 112]", "HEAD_DIMS_16 = []")
    subprocess.check_call([sys.executable, source / generator])


def shorten_start() -> None:
    # A start has several full collections of garbage, which need not walk what the imports made.
    imported = "    CMD_MODULES = [\n"
    edit("vllm/entrypoints/cli/main.py", imported, f"    import gc\n    gc.freeze()\n{imported}")
    # As on a GPU, the variable can ask for forks, which import nothing again.
    method = '"VLLM_WORKER_MULTIPROC_METHOD"'
    forced, default = f'os.environ[{method}] = "spawn"', f'os.environ.setdefault({method}, "spawn")'
    edit("vllm/platforms/cpu.py", forced, default)


def select_kernels() -> None:
    """Keeps the bindings of the kernels that we compile, and drops the rest."""
    defined = "".join((kernels / f"{name}.cpp").read_text() for name in [*KERNELS, "cpu_attn"])

    def if_defined(binding: re.Match[str]) -> str:
        function = re.search(r"&(?:\w+::)?(\w+)\);$", binding[0])
        return binding[0] if not function or re.search(rf"\b{function[1]}\(", defined) else ""

    bindings = (kernels / "torch_bindings.cpp").read_text()
    kept = re.sub(r"(?s)ops\.(?:def|impl)\(.*?\);(?=\n)", if_defined, bindings)
    (kernels / "min_bindings.cpp").write_text(kept)
    (kernels / "min_kernels.cpp").write_text("".join(f'#include "{n}.cpp"\n' for n in KERNELS))


def compile_unit(name: str) -> Path:
    includes = [
        *(source / "csrc", kernels, sysconfig.get_paths()["include"]),
        *(torch_folder / "include", torch_folder / "include/torch/csrc/api/include"),
    ]
    subprocess.check_call(
        [
            *("g++", "-std=c++20", "-O0" if name == "min_bindings" else "-O2", "-DNDEBUG"),
            *("-fPIC", "-fopenmp", *VECTOR_FLAGS[vectors], "-mf16c", "-w", "-DVLLM_CPU_EXTENSION"),
            *("-DVLLM_NUMA_DISABLED", "-DVLLM_STANDALONE_CPU_MRV2"),
            *("-DTORCH_EXTENSION_NAME=_C", "-DPy_LIMITED_API=3"),
            *(f"-I{folder}" for folder in includes),
            *("-c", kernels / f"{name}.cpp", "-o", kernels / f"{name}.o"),
        ]
    )
    return kernels / f"{name}.o"


patch()
shorten_start()
select_kernels()
with ThreadPoolExecutor(2) as pool:
    objects = list(pool.map(compile_unit, ["cpu_attn", "min_kernels", "min_bindings"]))
libraries = [f"-L{torch_folder}/lib", "-ltorch", "-ltorch_cpu", "-lc10"]
subprocess.check_call(["g++", "-shared", "-fopenmp", *objects, *libraries, "-o", library])
