"""The `probelight` command."""

import argparse
from collections.abc import Sequence

import fsspec

from probelight.core.messages import ProbelightError
from probelight.output.report.page import build_report


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="probelight", description="See what a model looked at while it trained.")
    summary = "make one self-contained HTML page of a saved run, or of two side by side"
    report = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "report", help=summary, description=summary
    )
    report.add_argument("run", metavar="RUN", help="the save_dir of an ExplanationMonitor")
    report.add_argument("other", metavar="OTHER_RUN", nargs="?", help="a second one, to compare with")
    report.add_argument("-o", "--output", default="report.html", help="default: %(default)s")
    args = parser.parse_args(arguments)
    try:
        page = build_report([args.run, *filter(None, [args.other])]).encode()
        with fsspec.open(args.output, "wb", expand=False) as file:
            file.write(page)
    except (ProbelightError, OSError) as error:
        parser.exit(1, f"probelight: {error}\n")
    print(f"Wrote {args.output} ({len(page) / 1e6:.1f} MB)")
