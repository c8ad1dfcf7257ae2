"""Every file, listener and process that a child reaches for here is one that the test set up."""

import os
import socket
import subprocess
import sys
import tempfile

import pytest

from kernelsweep.evaluator.isolation.command import run_confined
from kernelsweep.evaluator.isolation.level import containment_level, weakness


def python(code, policy, *arguments):
    return run_confined([sys.executable, "-S", "-c", f"import os, sys\n{code}", *arguments], policy, 60)


def test_files_outside_the_allow_list_cannot_be_read_or_written(policy, guarded, tmp_path):
    secret, cache = tmp_path / "credentials", tmp_path / "cache"
    secret.write_text("planted key")
    cache.mkdir()
    (cache / "entry").write_text("built")
    script = """cat "$2/entry"; cat "$1"; ln -s "$1" link; cat link; ln "$2/entry" hard; echo x > hard
        echo x > "$1"; echo x >> "$2/entry"; echo x > "$2/new"; rm "$2/entry"; echo mine > own"""
    allowed = policy(readable=[cache], layers=guarded)
    ended = run_confined(["sh", "-c", script, "sh", secret, cache], allowed, 60)
    assert ended.output.startswith("built")
    assert "planted key" not in ended.output
    assert secret.read_text() == "planted key"
    assert {path.name: path.read_text() for path in cache.iterdir()} == {"entry": "built"}
    assert (allowed.scratch / "own").read_text() == "mine\n"


@pytest.mark.parametrize("kind", ["tcp", "udp", "path", "abstract"])
def test_a_listener_cannot_be_reached(policy, guarded, kind):
    family = socket.AF_INET if kind in ("tcp", "udp") else socket.AF_UNIX
    style = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
    with tempfile.TemporaryDirectory() as folder, socket.socket(family, style) as listener:
        listener.bind({"path": f"{folder}/s", "abstract": f"\0{folder}"}.get(kind, ("127.0.0.1", 0)))
        listener.setblocking(False)
        if kind != "udp":
            listener.listen()
        arrival = (lambda: listener.recv(1)) if kind == "udp" else (lambda: listener.accept()[0].close())
        code = (
            f"import socket; s = socket.socket({family:d}, {style:d}); s.connect({listener.getsockname()!r})"
        )
        python(f"{code}; s.send(b'x')", policy(layers=guarded))
        with pytest.raises(BlockingIOError):
            arrival()
        exec(f"{code}; s.send(b'x'); s.close()", {})  # the same code does get through unconfined
        arrival()


def test_another_process_cannot_be_read_or_signalled(policy, guarded):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, env={"KEY": "planted key"}) as other:
        ended = python(f"print(open('/proc/{other.pid}/environ').read())", policy(layers=guarded))
        assert "planted key" not in ended.output and not ended.ok
        if "namespaces" in guarded:
            assert "ProcessLookupError" in python(f"os.kill({other.pid}, 0)", policy(layers=guarded)).output


def test_the_environment_holds_no_key(policy, monkeypatch):
    monkeypatch.setenv("SOME_PROVIDER_API_KEY", "planted key")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    without, with_gpu = (run_confined(["env"], policy(gpu=gpu), 60).output for gpu in (False, True))
    assert "planted key" not in without + with_gpu
    assert "CUDA_VISIBLE_DEVICES=\n" in without and "CUDA_VISIBLE_DEVICES=3\n" in with_gpu


def test_no_capability_is_left_or_regained(policy):
    status = run_confined(["cat", "/proc/self/status"], policy(), 60).output
    assert f"CapPrm:\t{0:016}" in status and "NoNewPrivs:\t1" in status


def driver(code, *prefix, **options):
    header = "from kernelsweep.evaluator.isolation import command, level, policy\nimport os, tempfile\n"
    run = [*prefix, sys.executable, "-c", header + code]
    return subprocess.run(run, capture_output=True, text=True, check=True, **options)


def test_a_checkout_on_the_path_shows_only_its_code(guarded, tmp_path):
    files = {"package/__init__.py": "code", "runs/a/journal": "run", ".env": "key", "hf/token": "token"}
    for name, text in (files | {"hf/hub/model": "weights"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"<{text}>")
    paths = [str(tmp_path / name) for name in (*files, "hf/hub/model")]
    code = f"""with tempfile.TemporaryDirectory() as scratch:
        print(command.run_confined(["cat", *{paths}], policy.Policy(scratch, layers={guarded}), 60).output)"""
    search = f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"
    env = os.environ | {"PYTHONPATH": search, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_CACHE": ""}
    seen = driver(code, cwd=tmp_path, env=env).stdout
    assert [text for text in (*files.values(), "weights") if f"<{text}>" in seen] == ["code", "weights"]


@pytest.fixture
def as_plain_user():
    """A command prefix: a user other than root, with no capability."""
    prefix = ["unshare", "--map-user=1000", "--map-group=1000"]
    if "namespaces" not in containment_level() or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs user namespaces")
    return prefix


def test_a_user_without_privileges_gets_the_same_level(as_plain_user):
    assert driver("print(level.containment_level())", *as_plain_user).stdout.strip() == containment_level()


def test_without_namespaces_it_runs_anyway_and_warns_once(as_plain_user):
    # In a user namespace with no mapping, the kernel refuses every further namespace.
    ran = driver(
        "level.warn_if_weak(); level.warn_if_weak(); print(level.containment_level())", "unshare", "-U"
    )
    assert ran.stdout.strip() == (containment_level().removeprefix("namespaces").strip("+") or "limits")
    assert ran.stderr.count("Containment is partial") == 1


def test_the_warning_names_what_is_open():
    assert weakness("namespaces+seccomp") is None
    assert "read and write your files" not in weakness("landlock+seccomp")
    assert "read and write your files" in weakness("limits") and "network" in weakness("limits")
