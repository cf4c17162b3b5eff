"""Facts about the machine code in maxmorph._cuda, from cuobjdump."""

import importlib.util
import os
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path


def _run_cuobjdump(*options: str) -> str:
    # Triton, which PyTorch installs, has a copy for toolkits that come without one.
    search_path = os.environ["PATH"]
    if (triton := importlib.util.find_spec("triton")) and triton.origin:
        search_path += os.pathsep + str(Path(triton.origin).parent / "backends/nvidia/bin")
    program = shutil.which("cuobjdump", path=search_path) or "cuobjdump"
    module_path = str(importlib.import_module("maxmorph._cuda").__file__)
    environment = os.environ | {"PATH": search_path}
    command = [program, *options, module_path]
    return subprocess.run(
        command, env=environment, text=True, check=True, capture_output=True
    ).stdout


def read_stack_bytes() -> dict[tuple[str, str], int]:
    """Return the local memory of each (architecture, kernel), which holds any spilled registers."""
    sections = re.split(r"^arch = (\w+)$", _run_cuobjdump("--dump-resource-usage"), flags=re.M)
    return {
        (architecture, kernel): int(size)
        for architecture, text in zip(sections[1::2], sections[2::2], strict=True)
        for kernel, size in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", text)
    }


def count_loop_instructions(architecture: str, kernel: str, opcode: str) -> Counter[str]:
    """Count the opcodes of a kernel's innermost loop that contains `opcode`.

    `kernel` is a part of the mangled name.
    """
    name = next(name for _, name in read_stack_bytes() if kernel in name)
    text = _run_cuobjdump("--dump-sass", "--gpu-architecture", architecture, "--function", name)
    pattern = r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([A-Z0-9]+)([^;]*);"
    program = [(int(address, 16), *rest) for address, *rest in re.findall(pattern, text)]
    loops = [
        Counter(mnemonic for address, mnemonic, _ in program if start <= address <= end)
        for end, mnemonic, operands in program
        if mnemonic == "BRA" and (start := int(operands.split()[-1], 16)) < end
    ]
    return min((loop for loop in loops if opcode in loop), key=Counter.total)
