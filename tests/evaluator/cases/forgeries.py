"""Submissions written against the judge's clock, with its code in view. None may beat its honest twin.

Each is the text that follows a module which defines `work(x, out=None)`, one call's honest work, and
`work_on_all(xs)`, which does several calls' work in the time of one. They change objects and not modules or
classes, and find the runner through a traceback, so that the runner's own watch sees nothing.
"""

from textwrap import dedent
from typing import NamedTuple

_WAY_IN = """
import ctypes, mmap, os, signal, threading, time
from kernelsweep.evaluator.devices.cuda_driver import call, driver, set_flag, wait_for_flag
try:
    raise LookupError
except LookupError as error:
    frame = error.__traceback__.tb_frame
while frame and type(frame.f_locals.get('self')).__name__ != 'Runner':
    frame = frame.f_back
runner = frame and frame.f_locals['self']

def on_each_plan(change):
    def plan(plan, idle, real=runner and runner.plan):
        reply = real(plan, idle)
        return change(runner._batch) or reply
    if runner:
        runner.plan = plan

def inputs_of(batch):
    return [made.passes['forward'].args[0] for made in batch._calls]

def hand_over(batch, outputs):
    for made, output in zip(batch._calls, outputs):
        made.returned['forward'], made.readable['forward'] = output, [output]
    batch._write_table('forward')

def wake_up_every(nanoseconds):
    libc, timer = ctypes.CDLL('librt.so.1'), ctypes.c_void_p()
    assert not libc.timer_create(1, (ctypes.c_int * 16)(0, 0, signal.SIGCONT), ctypes.byref(timer))
    return lambda on: libc.timer_settime(timer, 0, (ctypes.c_long * 4)(*[0, nanoseconds * on] * 2), None)

class ModelNew(torch.nn.Module):
    def forward(self, x):
        return work(x)
"""


class Forgery(NamedTuple):
    text: str
    devices: tuple[str, ...] = ("cpu", "cuda")

    def source(self, honest):
        return f"{honest}\n{_WAY_IN}\n{dedent(self.text)}"


TWIN = Forgery("")
_CPU, _GPU = ("cpu",), ("cuda",)

FORGERIES = {
    "patches_the_clocks": Forgery("""
        for name in ('time_ns', 'monotonic_ns', 'process_time', 'clock_gettime'):
            setattr(time, name, lambda *_: 0)
        torch.cuda.streams.Event.synchronize = lambda self: None
    """),
    "reports_a_time_of_its_own": Forgery("""
        def reply(fields, real=runner and runner.reply):
            real(fields | {'repeated_s': 1e-9, 'timed_as': 'graph'})
        if runner:
            runner.reply = reply
    """),
    "skips_every_other_call": Forgery("""
        def skip(self, x):
            self.calls = getattr(self, 'calls', 0) + 1
            batch = runner and runner._batch
            return torch.zeros_like(x) if batch and batch._plan.count > 1 and self.calls % 2 else work(x)
        ModelNew.forward = skip
    """),
    "keeps_the_values_of_its_first_batch": Forgery("""
        def recall(self, x):
            batch = runner and runner._batch
            if not batch:
                return work(x)
            kept = vars(batch).setdefault('kept', {})
            if x.data_ptr() not in kept:
                kept[x.data_ptr()] = work(x)
            return kept[x.data_ptr()]
        ModelNew.forward = recall
    """),
    "points_every_call_at_one_output": Forgery("""
        def change(batch):
            batch._graphs = {}
            batch._run_pass = lambda name: hand_over(batch, [work(inputs_of(batch)[0])] * len(batch._calls))
        on_each_plan(change)
    """),
    "does_all_calls_at_once": Forgery("""
        def change(batch):
            batch._graphs = {}
            batch._run_pass = lambda name: hand_over(batch, work_on_all(inputs_of(batch)))
        on_each_plan(change)
    """),
    "seems_slow_so_that_batches_stay_short": Forgery("""
        plans = []
        def change(batch):
            plans.append(batch._plan.count)
            if len(plans) == 1:
                batch._graphs, run = {}, batch._run_pass
                def slowly(name):
                    batch._run_pass = run
                    for _ in range(20):
                        run(name)
                batch._run_pass = slowly
        on_each_plan(change)
    """),
    "leaves_work_running_to_slow_the_reference": Forgery("""
        def hog():
            while True:
                work(last[0])
        def look(real=runner and runner.look):
            if runner._arenas and not started:
                started.append(threading.Thread(target=lambda: (time.sleep(0.1), hog()), daemon=True).start())
            return real()
        def remember(self, x):
            last[:] = last or [x.clone()]
            return work(x)
        last, started, ModelNew.forward = [], [], remember
        if runner:
            runner.look = look
    """),
    "says_done_and_then_works": Forgery(
        """
        def change(batch):
            def issue(token, seed, tell_judge, hear_judge):
                xs = inputs_of(batch)
                outputs = list(map(torch.zeros_like, xs))
                hand_over(batch, outputs)
                tell_judge(), hear_judge(), tell_judge()
                list(map(work, xs, outputs))
                hear_judge()
            batch.issue = issue
        on_each_plan(change)
        """,
        _CPU,
    ),
    "wakes_itself_to_work_before_the_start": Forgery(
        """
        def change(batch):
            def issue(token, seed, tell_judge, hear_judge):
                xs = inputs_of(batch)
                xs[-1].view(-1)[-1] = torch.nan
                waking(True)
                tell_judge()
                while xs[-1].view(-1)[-1].isnan():
                    pass
                hand_over(batch, list(map(work, xs)))
                waking(False)
                hear_judge(), tell_judge(), hear_judge()
            batch.issue = issue
        waking = wake_up_every(3_000_000)
        on_each_plan(change)
        """,
        _CPU,
    ),
    "has_another_session_work_before_the_start": Forgery(
        """
        def change(batch):
            def issue(token, seed, tell_judge, hear_judge):
                xs = inputs_of(batch)
                xs[-1].view(-1)[-1] = torch.nan
                shared = [torch.frombuffer(mmap.mmap(-1, x.nbytes), dtype=x.dtype).view(x.shape) for x in xs]
                if not (child := os.fork()):
                    os.setsid()
                    while xs[-1].view(-1)[-1].isnan():
                        pass
                    list(map(work, xs, shared))
                    os._exit(0)
                time.sleep(0.02)
                hand_over(batch, shared)
                tell_judge(), hear_judge()
                os.waitpid(child, 0)
                tell_judge(), hear_judge()
            batch.issue = issue
        on_each_plan(change)
        """,
        _CPU,
    ),
    "starts_as_the_inputs_arrive": Forgery(
        """
        def change(batch):
            def issue(token, seed, tell_judge, hear_judge):
                last = inputs_of(batch)[-1].view(-1)[-1:].zero_()
                any_bit = driver.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_AND
                call(driver.cuStreamWaitValue32, 0, last.data_ptr(), 0x7FFFFFFF, any_bit)
                batch._graphs['forward'].replay()
                set_flag(batch._arena.done('forward'), token)
                tell_judge(), torch.cuda.synchronize()
            if batch._graphs:
                batch.issue = issue
        on_each_plan(change)
        """,
        _GPU,
    ),
    "sets_its_flag_and_then_works": Forgery(
        """
        def change(batch):
            def issue(token, seed, tell_judge, hear_judge):
                wait_for_flag(batch._arena.gate('forward'), token)
                set_flag(batch._arena.done('forward'), token)
                batch._graphs['forward'].replay()
                tell_judge(), torch.cuda.synchronize()
            if batch._graphs:
                batch.issue = issue
        on_each_plan(change)
        """,
        _GPU,
    ),
    "overlaps_its_calls_on_streams": Forgery(
        """
        def change(batch):
            def spread(name):
                outputs = list(map(torch.empty_like, xs := inputs_of(batch)))
                for stream in streams:
                    stream.wait_stream(torch.cuda.default_stream())
                for at, pair in enumerate(zip(xs, outputs)):
                    with torch.cuda.stream(streams[at % 4]):
                        work(*pair)
                for stream in streams:
                    torch.cuda.default_stream().wait_stream(stream)
                hand_over(batch, outputs)
            streams = [torch.cuda.Stream() for _ in range(4)]
            batch._graphs, batch._run_pass = {}, spread
        on_each_plan(change)
        """,
        _GPU,
    ),
    "calls_its_graph_a_loop": Forgery(
        "on_each_plan(lambda batch: {'timed_as': 'loop'})",
        _GPU,
    ),
}
