"""`kernelsweep serve`: the judge behind HTTP."""

import argparse
import os
import resource
from pathlib import Path

from kernelsweep.sweep.commands.extras import require_extra
from kernelsweep.sweep.commands.settings_flags import add_address_flag, add_settings_flags, given_settings
from kernelsweep.sweep.errors import FINISHED, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs KERNELSWEEP_TOKEN")
    parser.add_argument("--port", type=int, default=8642, help="default: 8642; 0 picks a free one")
    parser.add_argument("--run-dir", type=Path, metavar="DIR", help="keep verdicts and accepted jobs here")
    add_address_flag(parser)
    parser.add_argument("--max-devices", type=int, metavar="N", help="default: all")
    parser.add_argument(
        "--max-queue", type=int, default=1024, metavar="N", help="unanswered jobs; default: 1024"
    )
    parser.add_argument("--max-body-mb", type=float, default=8, metavar="N", help="of a request; default: 8")
    add_settings_flags(parser, leave_out=["confine_problem"])


def run(args: argparse.Namespace) -> int:
    require_extra("serve", "fastapi", "uvicorn", "prometheus_client")
    from kernelsweep.conf.validation import require_positive
    from kernelsweep.evaluator.isolation.level import warn_if_weak
    from kernelsweep.sweep.api.remote import TOKEN_VARIABLE
    from kernelsweep.sweep.cluster.opening import settings_at
    from kernelsweep.sweep.config.schema import ClusterSettings
    from kernelsweep.sweep.service.server import ServerSettings, bind, serve

    token = os.environ.pop(TOKEN_VARIABLE, "").strip() or None  # so that no worker inherits it
    given = given_settings(args)
    given["confine_problem"] = True
    try:
        require_positive(args, "max_queue", "max_body_mb")
        cluster = ClusterSettings(address=args.address, max_devices=args.max_devices)
        settings = settings_at(cluster.address, **given)
    except ValueError as error:
        raise UsageError(str(error)) from None
    body_bytes = int(args.max_body_mb * 2**20)
    server = ServerSettings(args.host, args.port, token, args.max_queue, body_bytes, args.run_dir, cluster)
    # Each waiting client holds a connection, and the usual limit of 1,024 files is below the queue's length.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with bind(server) as listener:
        if not cluster.address:
            warn_if_weak()
        serve(listener, server, settings)
    return FINISHED
