"""The judge's process for one untrusted problem. It is confined, and its station takes only JSON from it."""

import base64
import dataclasses
import os
import pickle

from kernelsweep.evaluator.isolation.channel import Channel
from kernelsweep.evaluator.isolation.forkserver import shared_server
from kernelsweep.evaluator.station.confined_judge import REPORTS
from kernelsweep.evaluator.station.judge_process import serve, start
from kernelsweep.evaluator.station.protocol import Report


def main(station: Channel) -> None:
    def tell(report: Report, note: str | None = None) -> None:
        kind = type(report).__name__
        station.send({"kind": kind, "report": REPORTS[kind].dump_python(report), "note": note})

    first = station.receive()
    if (state := start(first["device"], shared_server(), os.getcwd(), tell)) is None:
        return
    if first["note"]:  # only this problem's own judges have written it
        state.measured.own.update(pickle.loads(base64.b64decode(first["note"])))
    while True:
        station.receive()
        with open(station.take_fds()[0], "rb") as file:
            outcome = serve(state, pickle.load(file))
        if outcome.harness_error:  # the nested fork server may be gone, and only a new judge gets a new one
            outcome = dataclasses.replace(outcome, judge_lost=True)
        tell(outcome, base64.b64encode(pickle.dumps(state.measured.own)).decode())
