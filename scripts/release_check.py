"""Checks that are too slow for each commit: installs as users make them, and sanitizers.

Usage: release_check.py CHECK..., with the names in CHECKS. The sdist and the wheel stay in dist/.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SOURCE = ROOT / "python" / "maxmorph"
ARM_COMPILER = "aarch64-linux-gnu-g++"
ASAN_FLAGS = (
    "-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all "
    "-D_GLIBCXX_ASSERTIONS -DMAXMORPH_EXACT_SCRATCH "
    # With these checks, or with inline ones, each unrolled kernel takes minutes to compile.
    "-fno-sanitize=null,object-size,pointer-overflow,vptr -fno-sanitize-address-use-after-scope "
    "--param=asan-instrumentation-with-call-threshold=0"
)
KERNEL_TESTS = (
    *("maxout", "morphology", "w_operator", "backend/test_array_rules.py"),
    *("filter_net/test_inference.py", "package/test_properties.py", "io/test_model_fuzzing.py"),
)
PYTEST_WITH_MODULE = """
import importlib.util, sys, pytest
spec = importlib.util.spec_from_file_location("maxmorph._cpu", sys.argv[1])
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
sys.exit(pytest.main(sys.argv[2:]))
"""


class Failure(Exception):
    pass


def run_command(*command: str | Path, directory: Path, **variables: str) -> str:
    """Return a command's output. PYTHONPATH is removed, so it cannot import the checkout."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    process = subprocess.run(
        command,
        cwd=directory,
        env=inherited | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if process.returncode:
        raise Failure(f"{' '.join(map(str, command))}\n{process.stdout}")
    return process.stdout


def require_program(program: str) -> str:
    if not shutil.which(program):
        raise Failure(f"{program} is not on PATH")
    return program


def build_distribution(directory: Path, pattern: str, *options: str) -> Path:
    run_command(
        sys.executable,
        "-m",
        "build",
        "--outdir",
        directory / "dist",
        *options,
        ROOT,
        directory=directory,
    )
    shutil.copytree(directory / "dist", ROOT / "dist", dirs_exist_ok=True)
    return next(directory.glob(f"dist/{pattern}"))


def install_and_smoke_test(
    directory: Path, source: str | Path, *files: str, **variables: str
) -> Path:
    """Install `source`, check for `files`, run main_job.py, and return the package's path."""
    python = directory / "env" / "bin" / "python"
    run_command(sys.executable, "-m", "venv", directory / "env", directory=directory)
    run_command(
        python, "-m", "pip", "install", "--no-compile", source, directory=directory, **variables
    )
    models = [str(path.relative_to(SOURCE)) for path in SOURCE.glob("_pretrained/*.npz")]
    job = shutil.copy(ROOT / "scripts" / "main_job.py", directory)
    print(run_command(python, job, *models, *files, directory=directory), end="")
    return next(directory.glob("env/lib/*/site-packages/maxmorph"))


def check_wheel(directory: Path) -> None:
    """A wheel for the CPU, like cibuildwheel's, that is built from the sdist."""
    install_and_smoke_test(
        directory, build_distribution(directory, "*.whl", "-Ccmake.define.MAXMORPH_CUDA=OFF")
    )


def check_sdist(directory: Path) -> None:
    """The sdist, with nvcc."""
    require_program("nvcc")
    install_and_smoke_test(
        directory, build_distribution(directory, "*.tar.gz", "--sdist"), "_cuda.*.so"
    )


def check_git(directory: Path) -> None:
    """The last commit by its git URL, with Clang and without nvcc."""
    commit = run_command("git", "rev-parse", "HEAD", directory=ROOT).strip()
    # CMake looks for nvcc beyond PATH too, but not once CUDACXX names another.
    compilers = {"CXX": require_program("clang++"), "CUDACXX": str(directory / "no-nvcc")}
    package = install_and_smoke_test(directory, f"git+{ROOT.as_uri()}@{commit}", **compilers)
    if any(package.glob("_cuda.*")):
        raise Failure("nvcc was found")
    if b"clang version" not in next(package.glob("_cpu.*.so")).read_bytes():
        raise Failure("Clang was not used")


def compile_module(name: str, **settings: str) -> Path:
    """Build the CPU module in a directory that later checks reuse, and return its file."""
    cmake, built = Path(sysconfig.get_path("scripts"), "cmake"), ROOT / "build" / name
    settings |= {
        "MAXMORPH_CUDA": "OFF",
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": run_command(
            sys.executable, "-m", "pybind11", "--cmakedir", directory=ROOT
        ).strip(),
    }
    run_command(cmake, "-B", built, *(f"-D{k}={v}" for k, v in settings.items()), directory=ROOT)
    jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count()))
    run_command(cmake, "--build", built, "--parallel", jobs, directory=ROOT)
    return next(built.glob("_cpu*.so"))


def check_arm(directory: Path) -> None:
    """The CPU module, cross-compiled for AArch64 with warnings as errors."""
    module = compile_module(
        "aarch64",
        CMAKE_SYSTEM_NAME="Linux",
        CMAKE_SYSTEM_PROCESSOR="aarch64",
        CMAKE_CXX_COMPILER=require_program(ARM_COMPILER),
        CMAKE_CXX_FLAGS="-Werror",
        CMAKE_BUILD_TYPE="Release",
        # The host's headers serve, since both are 64-bit little-endian Linux.
        Python_INCLUDE_DIR=sysconfig.get_path("include"),
    )
    disassembler = ARM_COMPILER.replace("g++", "objdump")
    if "\tfmla\tv" not in run_command(disassembler, "-d", module, directory=directory):
        raise Failure("the module has no NEON multiply-add")


def check_asan(directory: Path) -> None:
    """The tests of the CPU's kernels, under AddressSanitizer and UBSan."""
    module = compile_module(
        "asan", CMAKE_CXX_COMPILER=require_program("g++"), CMAKE_CXX_FLAGS=ASAN_FLAGS
    )
    # Python is not instrumented, so the runtime comes first, with the library whose throw it wraps.
    libraries = [
        run_command("g++", f"-print-file-name={name}", directory=directory).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    report = run_command(
        *(sys.executable, "-c", PYTEST_WITH_MODULE, module, "--quiet", "--capture=sys"),
        *("-m", "not (emulator or cuda or slow)", *(f"tests/{x}" for x in KERNEL_TESTS)),
        *("-k", "not two_to_the_31"),  # which take minutes here
        directory=ROOT,
        LD_PRELOAD=" ".join(libraries),
        # Python frees little at its exit, and allocates too often to note each stack.
        ASAN_OPTIONS="detect_leaks=0:malloc_context_size=0",
        UBSAN_OPTIONS="print_stacktrace=1",
    )
    print(report.splitlines()[-1])


def check_tsan(directory: Path) -> None:
    """The thread pool, the scratch memory and the region kernels, under ThreadSanitizer."""
    runtime = [ROOT / f"csrc/cpu/runtime/{name}.cpp" for name in ("scratch", "thread_pool")]
    regions = [path for path in ROOT.glob("csrc/cpu/**/regions/*.cpp") if path.stem != "dispatch"]
    flags = "-std=c++20", "-O1", "-g", "-fsanitize=thread", "-DMAXMORPH_ISA=baseline"
    for sources in (
        [ROOT / "tests/backend/thread_pool_stress.cpp", *runtime],
        [ROOT / "tests/morphology/region_kernels_stress.cpp", *runtime, *regions],
    ):
        compiler, include = require_program("g++"), f"-I{ROOT / 'csrc'}"
        run_command(compiler, *flags, include, *sources, "-o", "stress", directory=directory)
        print(
            run_command(directory / "stress", directory=directory, TSAN_OPTIONS="halt_on_error=1"),
            end="",
        )


def check_cibuildwheel(directory: Path) -> None:
    """The settings in pyproject.toml, as far as they can be tried without containers."""
    for platform, machines in ("linux", "x86_64,aarch64"), ("macos", "arm64"):
        options = "--print-build-identifiers", "--platform", platform, "--archs", machines
        wheels = run_command(sys.executable, "-m", "cibuildwheel", *options, directory=ROOT).split()
        if not wheels:
            raise Failure(f"no wheel would be built for {platform}")
        print(*wheels)


CHECKS = {
    check.__name__.removeprefix("check_"): check
    for check in (
        check_wheel,
        check_sdist,
        check_git,
        check_arm,
        check_asan,
        check_tsan,
        check_cibuildwheel,
    )
}


def main(names: list[str]) -> int:
    if not names or not CHECKS.keys() >= set(names):
        sys.exit(f"usage: release_check.py CHECK..., each one of {', '.join(CHECKS)}")
    failed = []
    for name in names:
        print(f"== {name}: {CHECKS[name].__doc__}", flush=True)
        started = time.perf_counter()
        with tempfile.TemporaryDirectory(prefix="maxmorph-") as directory:
            try:
                CHECKS[name](Path(directory))
            except Failure as failure:
                print(failure)
                failed.append(name)
        outcome = "FAILED" if name in failed else "passed"
        print(f"== {name} {outcome} in {time.perf_counter() - started:.0f} s", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
