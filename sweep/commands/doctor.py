"""`kernelsweep doctor`: can this machine run this config? The exit code is 1 if it cannot."""

import argparse
import dataclasses
import json

from kernelsweep.analysis.output.printable import printable
from kernelsweep.sweep.errors import FINISHED, UNFINISHED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="check this config's backends, models and cluster")
    parser.add_argument("--json", action="store_true", help="print one JSON list")
    parser.add_argument("overrides", nargs="*", metavar="OVERRIDE", help="KEY=VALUE, as for `run`")


def run(args: argparse.Namespace) -> int:
    from kernelsweep.evaluator.station.station import default_device_type
    from kernelsweep.sweep.checkup import examine
    from kernelsweep.sweep.config.compose import config_file, new_config

    file = config_file(args.config) if args.config else None
    findings = []
    for finding in examine(new_config(file, args.overrides, lambda _: default_device_type())):
        findings.append(finding)
        if not args.json:
            print(printable(f"{finding.level:<8} {finding.check}: {finding.detail}"), flush=True)
    if args.json:
        print(json.dumps([dataclasses.asdict(finding) for finding in findings]))
    return UNFINISHED if any(finding.level == "problem" for finding in findings) else FINISHED
