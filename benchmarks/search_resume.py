"""How long a stopped search takes to resume, against the size of its journal.

    python -m benchmarks.search_resume [--nodes 125 250 500 1000 2000]

Each search is stopped with one turn to go. The time is from opening its journal to its next request, the best
of five. The model and the evaluator are stand-ins, since a resume calls neither; a kernel has 100 lines.
"""

import argparse
import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

from kernelsweep.agents.events import dump_event
from kernelsweep.agents.protocols import Halted
from kernelsweep.sweep.store.journals import Journals
from tests.agents.episodes import Improver, MarkedEvaluator, fenced, journaled, timed

STRATEGIES = ("refine", "best_of_n", "beam", "evolve")


class Stops(Improver):
    """Gives this many replies, and then halts the episode."""

    def __init__(self, replies):
        super().__init__()
        self.left = replies

    async def complete(self, messages, tools):
        if not self.left:
            raise Halted
        self.left -= 1
        body = "".join(
            f"value_{line} = {self.left % (line + 1)}  # one line of a kernel\n" for line in range(98)
        )
        reply = await super().complete([self.left], tools)
        return reply.model_copy(update={"message": fenced(timed(1 + self.left * 37 % 101 / 50) + body)})


def stopped_search(journals, strategy, nodes):
    whole = asyncio.run(
        journaled(Stops(nodes + 1), MarkedEvaluator(), strategy=strategy, max_turns=nodes + 1)
    )[1]
    kept = [event for event in whole[:-2] if getattr(event, "turn", 0) != nodes + 1]
    journals.path("search").write_bytes(b"".join(dump_event(event) + b"\n" for event in kept))


def resume_s(journals, strategy, nodes):
    began, evaluator = time.process_time(), MarkedEvaluator()
    with contextlib.suppress(Halted):
        past = journals.read("search")
        asyncio.run(journaled(Stops(0), evaluator, past, strategy=strategy, max_turns=nodes + 1))
        raise AssertionError("the search had nothing left to ask")
    assert not evaluator.calls
    return time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--nodes", type=int, nargs="+", default=[125, 250, 500, 1000, 2000])
    sizes = parser.parse_args().nodes
    print("strategy   nodes  journal MB  CPU ms  ms a node")
    with tempfile.TemporaryDirectory() as folder:
        journals = Journals(Path(folder))
        for strategy in STRATEGIES:
            for nodes in sizes:
                stopped_search(journals, strategy, nodes)
                ms = 1000 * min(resume_s(journals, strategy, nodes) for _ in range(5))
                megabytes = journals.size("search") / 1e6
                print(f"{strategy:9} {nodes:6} {megabytes:11.1f} {ms:7.0f} {ms / nodes:10.2f}")


if __name__ == "__main__":
    main()
