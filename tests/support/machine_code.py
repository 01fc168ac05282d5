"""Reading a compiled NVIDIA kernel."""

import functools
import json
import re
import subprocess
import tempfile

import triton


@functools.lru_cache(2)  # several checks read the same kernel
def _dump(cubin, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def disassemble(kernel):
    return _dump(kernel.asm["cubin"], "-sass")


def stack_bytes(kernel):
    """Return the kernel's stack size, which is nonzero if registers spill."""
    return int(re.search(r"STACK:(\d+)", _dump(kernel.asm["cubin"], "--dump-resource-usage"))[1])


def converted_constants(kernel):
    """Return the FP8 conversions whose operand is not a register. ptxas 12.8 gives them arbitrary results."""
    if "cvt.rn.f16x2.e4m3x2" not in kernel.asm["ptx"]:
        return []
    return re.findall(r"E4M3\.UNPACK_B R\d+, (?:RZ|[^R])[^;]*", disassemble(kernel))


def wgmma_loops(kernel):
    """Return the instructions of each innermost loop that contains a wgmma."""
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*(\w{4,5})\*/\s+(?:@\S+ )?(.*?);", disassemble(kernel))]
    jumps = [(int(target[1], 16), at) for at, text in code if (target := re.match(r"BRA.*0x(\w+)", text))]
    returns = {at for (_, wait), _, (at, _) in zip(code, code[1:], code[2:], strict=False) if "TRYWAIT" in wait}
    jumps = [jump for jump in jumps if jump[1] not in returns]  # an out-of-line barrier retry is not a loop
    wgmmas = [at for at, text in code if "GMMA" in text]
    around = ([(first, last) for first, last in jumps if first <= at <= last] for at in wgmmas)
    loops = {min(spans, key=lambda span: span[1] - span[0]) for spans in around if spans}
    return [[text for at, text in code if first <= at <= last] for first, last in loops]


def shared_bytes_stored(loop):
    """Return the bytes that a thread stores to shared memory in one iteration, not counting asynchronous copies."""
    sizes = {"U8": 1, "U16": 2, "64": 8, "128": 16, "2": 8, "4": 16}
    return sum(sizes.get(text.split()[0].split(".")[-1], 4) for text in loop if text.startswith("STS"))


def overwritten_operands(loop):
    """Return the instructions that write a register while an earlier wgmma may still be reading it."""
    running, started, writes = [], set(), []
    for text in loop + loop:
        if "GMMA" in text:
            if operand := re.match(r"\S+ R\d+, R(\d+),", text):
                started |= set(range(int(operand[1]), int(operand[1]) + 4))
            if "gsb0" in text:  # commits a group of wgmmas
                running, started = [*running, started], set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\w+)", text):
            running = running[max(0, len(running) - int(wait[1], 16)) :]
        elif write := re.match(r"(\S+) R(\d+),", text):
            count = 4 if re.search(r"\.128|88\.4", write[1]) else 2 if re.search(r"\.64|WIDE|88\.2", write[1]) else 1
            if started.union(*running) & set(range(int(write[2]), int(write[2]) + count)):
                writes.append(text)
    return writes


def scattered_reductions(ir):
    """Return the TTGIR layouts that are reduced along an axis whose lane or warp bits have a gap.

    Triton 3.6 and 3.7 assume that those bits are adjacent, and silently combine the wrong threads.
    """
    layouts, found = dict(re.findall(r"^(#linear\d*) = (.*)", ir, re.MULTILINE)), []
    for axis, layout in re.findall(r'"tt\.reduce".*?axis = (\d).*?\}\) : \(tensor<\w+, ([^)]*)', ir, re.DOTALL):
        axis, layout = int(axis), layout.split(", tensor<")[0]
        for sliced in re.findall(r"dim = (\d)", layout):
            axis += axis >= int(sliced)
        for name in re.findall(r"#linear\d*", layout):
            for bases in re.findall(r"(?:lane|warp) = (\[\[.*?\]\])", layouts[name]):
                if "0" in "".join(str(int(basis[axis] > 0)) for basis in json.loads(bases)).strip("0"):
                    found.append(layouts[name])
    return found
