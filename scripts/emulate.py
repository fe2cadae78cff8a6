"""Run Braze under qemu-user on other processors. It needs Debian or Ubuntu on x86, and qemu-user.

An arm64 Python and PyPI's aarch64 wheels are unpacked into a folder, and nothing is installed.
"""

import argparse
import os
import shutil
import subprocess
import sys
import time
import tomllib
from pathlib import Path
from typing import NamedTuple

PROJECT = Path(__file__).resolve().parents[1]
PYTHON = "python{}.{}".format(*sys.version_info)  # The same on both sides, which share bytecode.


class Processor(NamedTuple):
    target: str  # What Braze must choose.
    qemu_cpu: str
    arm_part: int = 0
    arm_features: str = ""  # As Linux lists them.


ARMV8_0 = "fp asimd aes pmull sha1 sha2 crc32 cpuid"
ARMV8_2 = f"{ARMV8_0} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp"
PROCESSORS = {
    "cortex-a72": Processor("generic", "cortex-a72", 0xD08, ARMV8_0),
    "neoverse-n1": Processor("neon", "neoverse-n1", 0xD0C, ARMV8_2),
    # A Neoverse V1, less what Braze does not use and qemu is very slow at.
    "i8mm": Processor("neon-i8mm", "max,sve=off,sme=off,pauth=off", 0xD40, f"{ARMV8_2} i8mm bf16"),
    "nehalem": Processor("generic", "Nehalem"),
    "ivy-bridge": Processor("generic", "IvyBridge,-x2apic,-tsc-deadline"),
}
CHECKS = "tests/emulated/on_qemu.py"
QUICK = [CHECKS, "-m", "not slow"]
EVERYTHING = [
    *(CHECKS, "-m", "slow or not slow", "-rP"),
    "tests/cpu/test_language.py",
    "tests/fusion/test_operators.py",
]


def run(*command: object) -> None:
    subprocess.run(list(map(str, command)), check=True)


def unpack_python(folder: Path) -> None:
    """Apt gets a state of its own, in which the machine is arm64 and has no packages."""
    apt = folder / "apt"
    for name in ("lists", "archives"):
        (apt / name / "partial").mkdir(parents=True, exist_ok=True)
    (apt / "status").touch()
    options = ["-qq", "-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]
    options += [f"-oDir::State={apt}", f"-oDir::State::status={apt}/status", f"-oDir::Cache={apt}"]
    run("apt-get", *options, "update")
    packages = PYTHON, "libstdc++6"
    run("apt-get", *options, "install", "--download-only", "--no-install-recommends", *packages)
    for package in (apt / "archives").glob("*.deb"):
        run("dpkg-deb", "--extract", package, folder / "root")
    shutil.rmtree(apt)


def set_up_arm(folder: Path) -> None:
    """Set up `folder / "root"`, unless it is already there for these requirements."""
    project = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], "pytest", "hypothesis", "cloudpickle"]
    constraints, stamp = PROJECT / "constraints.txt", folder / "root" / "requirements"
    requirements = "\n".join([PYTHON, *wanted, constraints.read_text()])
    if stamp.exists() and stamp.read_text() == requirements:
        return
    print(f"Unpacking an arm64 Python and its wheels, about 5 GB, into {folder}", flush=True)
    shutil.rmtree(folder / "root", ignore_errors=True)
    unpack_python(folder)
    libraries = folder / "root/usr/lib"
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 37))]
    # PyPI's PyTorch for aarch64 does not load without NVIDIA's libraries, which are most of this.
    run(
        *(sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"),
        *("--target", libraries / "python3/dist-packages", "--constraint", constraints),
        *("--only-binary=:all:", *(f"--platform={tag}_aarch64" for tag in tags), *wanted),
    )
    run(sys.executable, "-m", "compileall", "-q", libraries / PYTHON)
    stamp.write_text(requirements)


def arm_prefix(folder: Path, name: str) -> Path:
    """What qemu lays over `/`. PyTorch would crash on the /proc and /sys of an x86 host."""
    prefix, processor, listing = folder / name, PROCESSORS[name], ""
    for cpu in range(os.cpu_count() or 1):
        registers = prefix / f"sys/devices/system/cpu/cpu{cpu}/regs/identification"
        registers.mkdir(parents=True, exist_ok=True)
        (registers / "midr_el1").write_text(f"{0x410F0000 | processor.arm_part << 4:#018x}\n")
        listing += (
            f"processor\t: {cpu}\nFeatures\t: {processor.arm_features}\nCPU implementer\t: 0x41\n"
            f"CPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {processor.arm_part:#x}\n"
            "CPU revision\t: 0\n\n"
        )
    (prefix / "proc").mkdir(exist_ok=True)
    (prefix / "proc/cpuinfo").write_text(listing)
    for top in ("lib", "usr"):
        if not (prefix / top).is_symlink():
            (prefix / top).symlink_to(f"../root/{top}")
    return prefix


def passes(name: str, folder: Path, pytest_arguments: list[str]) -> bool:
    processor = PROCESSORS[name]
    qemu = "qemu-aarch64" if processor.arm_part else "qemu-x86_64"
    if shutil.which(qemu) is None:
        sys.exit(f"There is no {qemu}: apt-get install qemu-user")
    python = [sys.executable]
    if processor.arm_part:
        set_up_arm(folder)
        python = ["-L", str(arm_prefix(folder, name)), str(folder / "root/usr/bin" / PYTHON)]
    command = [qemu, "-cpu", processor.qemu_cpu, *python, "-m", "pytest", *pytest_arguments]
    command += ["-p", "tests.emulated.plugin", f"--expected-target={processor.target}"]
    command += [f"--native-python={sys.executable}", f"--kernel-cache={folder / 'kernels'}"]
    environment = os.environ | {"PYTHONPATH": str(PROJECT / "src"), "OMP_WAIT_POLICY": "passive"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    environment.pop("OPENBLAS_CORETYPE", None)  # It would name the host's instructions.
    print(f"\n{name}, which must choose the target {processor.target}", flush=True)
    start = time.monotonic()
    code = subprocess.call(command, cwd=PROJECT, env=environment)
    print(f"{name}: exit code {code} after {time.monotonic() - start:.0f} s", flush=True)
    return code == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--on", nargs="+", choices=PROCESSORS, help="by default, every Arm one")
    parser.add_argument("--all", action="store_true", help="every check, on every processor")
    parser.add_argument("--folder", type=Path, default=PROJECT / "build/emulated")
    parser.add_argument("pytest", nargs="*", help="after --, other tests to run, and options")
    options = parser.parse_args()
    names = options.on or [n for n, each in PROCESSORS.items() if options.all or each.arm_part]
    arguments = options.pytest or (EVERYTHING if options.all else QUICK)
    run(sys.executable, "-m", "compileall", "-q", PROJECT / "src")
    failed = [name for name in names if not passes(name, options.folder.resolve(), arguments)]
    sys.exit(f"Failed on {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
