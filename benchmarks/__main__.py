"""Runs probelight and its peers in turn and prints medians and ratios. Run nothing else on the machine meanwhile."""

import argparse
import importlib
import logging
import platform
import warnings

import torch

BENCHMARKS = [
    "shap_error",
    "shap_defaults",
    "callback",
    "one_pass",
    "kernel_shap",
    "drawing",
    "methods",
    "statistics",
    "other_callbacks",
    "models",
    "release",
    "explainer",
    "cost",
    "ranks",
    "report",
]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=f"some of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    logging.disable(logging.INFO)
    device = torch.device(args.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"torch {torch.__version__}, {hardware}, {torch.get_num_threads()} threads")
    for name in args.names or BENCHMARKS:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        print(f"\n## {benchmark.__doc__.splitlines()[0]}\n", flush=True)
        benchmark.main(device)


if __name__ == "__main__":
    main()
