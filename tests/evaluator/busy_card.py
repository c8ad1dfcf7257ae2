"""Another program on the card, which by default keeps it busy."""

import contextlib
import subprocess
import sys

_CHURN = "import torch; x = torch.ones(8192, 8192, device='cuda'); print(flush=True)\nwhile True: x @ x"


@contextlib.contextmanager
def busy_card(program=_CHURN):
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            yield
        finally:
            other.kill()
