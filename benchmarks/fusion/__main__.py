"""`braze.fuse` against eager PyTorch, `torch.compile`, ONNX Runtime and OpenVINO."""

import argparse
import os
import sys

# Without these, glibc gives large tensors back to the system, and page faults slow eager PyTorch.
ALLOCATOR = dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), "1000000000")
PARTS = ("models", "first-calls", "peers", "chains", "break-even", "chain-first-calls")


def main() -> None:
    import torch

    from benchmarks.fusion import cases, chains, first_calls, models, peers
    from benchmarks.fusion.contenders import CONTENDERS
    from benchmarks.harness import describe_machine, positive

    groups = {"main": cases.MAIN, "others": cases.OTHERS, "hard": cases.HARD}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fusion", description=__doc__)
    parser.add_argument("--part", choices=PARTS, nargs="+", default=PARTS, help="default: all")
    parser.add_argument(
        "--model",
        choices=[*groups, *cases.CASES],
        nargs="+",
        help="models or groups of them; default: all, and for peers the main ones",
    )
    parser.add_argument("--peer", choices=CONTENDERS, nargs="+", default=list(CONTENDERS))
    parser.add_argument("--chain", choices=chains.CHAINS, nargs="+", default=chains.CHAINS)
    parser.add_argument(
        "--rounds", type=positive, default=9, help="default: 9, and half as many for generate"
    )
    parser.add_argument(
        "--cold", action="store_true", help="export and compile again for the peers, and time that"
    )
    arguments = parser.parse_args()
    chosen = [name for each in arguments.model or () for name in groups.get(each, [each])]
    rounds, wrong = arguments.rounds, []
    parts = {
        "models": lambda: wrong.extend(models.report(chosen or list(cases.CASES), rounds)),
        "first-calls": first_calls.report_programs,
        "peers": lambda: peers.report(
            chosen or list(cases.MAIN), arguments.peer, rounds, arguments.cold
        ),
        "chains": lambda: print(f"\n{chains.speed(arguments.chain, rounds)}", flush=True),
        "break-even": lambda: print(f"\n{chains.break_even(arguments.chain, rounds)}", flush=True),
        "chain-first-calls": lambda: first_calls.report_chains(arguments.chain),
    }
    print(f"{describe_machine(['braze', 'torch', 'transformers'])} Runs are interleaved.")
    for part in arguments.part:
        torch.manual_seed(0)
        with torch.inference_mode():
            parts[part]()
    if wrong:
        sys.exit(f"Fusion did not give eager's answers on {', '.join(wrong)}.")


if __name__ == "__main__":
    if not ALLOCATOR.keys() <= os.environ.keys():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], ALLOCATOR | os.environ)
    main()
