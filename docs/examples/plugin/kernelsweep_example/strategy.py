"""A strategy: repair a kernel until it is correct. It resumes after a crash with no code for that."""

from kernelsweep.plugins import Context, Strategy


class UntilCorrect(Strategy):
    attempts: int = 3  # an option, as in `strategy: {name: until_correct, attempts: 5}`

    async def run(self, context: Context) -> None:
        kernel = None
        for _ in range(self.attempts):
            kernel = await context.propose(kernel) or kernel
            if kernel and kernel.correct:
                return
