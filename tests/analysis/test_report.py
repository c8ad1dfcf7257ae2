import argparse
import dataclasses
import json
import os
import re
import shlex
import shutil
import threading
from xml.etree import ElementTree

import pytest

from kernelsweep.agents.events import Failed, Regraded
from kernelsweep.agents.outcome import bad_problem
from kernelsweep.analysis.report import site
from kernelsweep.analysis.report.reproduce import command
from kernelsweep.evaluator.records.job import Evaluation
from kernelsweep.evaluator.records.profile import KernelProfile, Profile, Stall
from kernelsweep.evaluator.records.settings import EvalSettings
from kernelsweep.evaluator.records.verdict import Flag, Verdict
from kernelsweep.sweep.cli import main
from kernelsweep.sweep.commands.eval import add_arguments as add_eval_arguments
from tests.analysis.journals import NO_KERNEL, Journals, correct, plan, played, reply

HOSTILE = '</pre></script><img src=x onerror="window.ran=1"><script>window.ran=1</script> $\\frac{ & \'#'
CODE = f'\nimport torch\nsource = """\n__global__ void k() {{ return; }}\n"""\n# {HOSTILE}\n'
FIGURES = (
    "leaderboard",
    "fast_p",
    "heat_map",
    "speedup_vs_fusion",
    "score_vs_cost",
    "success_by_turn",
    "time",
)
QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
)


def hostile_episode():
    verdict = correct(
        500.0, Flag(name=HOSTILE, severity="review", evidence=HOSTILE), fusion_ratio=9.0, seed=7
    )
    kernel = KernelProfile(
        name=HOSTILE, custom=True, time_us=3, stalls=[Stall(reason="barrier", share_pct=40)]
    )
    again = Evaluation(action="submit", verdict=verdict, profile=Profile(source="ncu", kernels=[kernel]))
    events = [*played(correct(77.0), CODE, HOSTILE), Regraded(evaluation=again, settings={"trials": 9})]
    return plan(f"../{HOSTILE}", model=HOSTILE, problem=HOSTILE, source=CODE), events


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report with spaces #1")
    journals = Journals(
        hostile_episode(),
        (plan("cheat", model="beta"), played(Verdict(status="rejected", flag_details=[NO_KERNEL]))),
        (plan("unusable", model="beta", problem="ranks"), [bad_problem(HOSTILE)]),
        (plan("outage", model="beta", problem="p1"), [Failed(cause="provider", error=HOSTILE)]),
        (plan("halfway", model="beta", problem="p2"), [reply(1, ("compile_kernel", {"kernel_code": 5}))]),
    )
    for n in range(1, 111):
        verdict = correct(n / 10, fusion_ratio=n % 3 + 1.0)
        journals.add(plan(f"e{n}", model="_alpha", problem=f"p{n % 11}", sample=n // 11), played(verdict))
    journals.write(folder / "run")
    assert main(["report", str(folder / "run"), "-o", str(folder / "site")]) == 0
    return folder / "site"


@pytest.fixture(scope="module")
def browser():
    executable = next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )
    if executable is None:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=[*QUIET.split(), "--disable-sync"])


@pytest.fixture
def page(browser, report):
    """Fails the test if a page logs anything, runs injected code, or asks for a file outside the report."""
    page = browser.new_page(offline=True)
    page.set_default_timeout(15_000)
    problems = []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("requestfailed", lambda request: problems.append(request.url))
    page.on(
        "request", lambda request: request.url.startswith(report.as_uri()) or problems.append(request.url)
    )
    page.goto((report / "index.html").as_uri())
    yield page
    assert page.evaluate("window.ran") is None
    page.close()
    assert problems == []


def cells(page, heading):
    place = page.locator("#episodes th").all_inner_texts().index(heading) + 1
    return page.locator(f"#episodes td:nth-child({place})").all_inner_texts()


def test_the_table_filters_searches_sorts_and_pages(page):
    page.get_by_role("link", name="Episodes", exact=True).click()
    page.wait_for_load_state()
    assert page.inner_text("#count") == "115 of 115 episodes"
    page.get_by_role("button", name="Speedup").click()
    assert [text[:-1] for text in cells(page, "Speedup")[:3]] == ["500", "11.0", "10.9"]
    page.get_by_role("button", name="Speedup").click()
    assert cells(page, "Speedup")[0][:-1] == "0.100"
    page.click("#next")
    assert cells(page, "Speedup")[-4:] == ["-"] * 4
    page.select_option("select[name=model]", "beta")
    assert cells(page, "Model") == ["beta"] * 4
    page.fill("#search", "NO_CUSTOM")
    page.reload()
    assert cells(page, "Problem") == ["level1/relu"]
    page.click("#clear")
    assert page.inner_text("#count") == "115 of 115 episodes"


def test_two_clicks_lead_from_a_number_to_its_transcript_and_hostile_text_stays_text(page):
    page.locator(".board tr", has_text="window.ran").first.locator("a.figure").nth(2).click()
    page.wait_for_load_state()
    assert cells(page, "Model") == [HOSTILE]
    page.locator("#episodes tbody a").click()
    page.wait_for_load_state()
    assert HOSTILE in page.inner_text("h1")
    for place in (".evidence p", ".reasoning", ".call pre[data-language=log]", "summary code"):
        assert HOSTILE in page.locator(place).first.text_content()
    assert page.text_content(".whole pre") == CODE
    assert {"import", "__global__"} <= set(page.locator(".whole .keyword").all_inner_texts())
    assert page.locator(".removed").all_text_contents() == ["-first = 1\n"]
    for expected in ("77.0", "stall: barrier", "One turn is left.", "--seed 7"):
        assert expected in page.inner_text("main")
    assert page.locator("img").count() == 0


def test_a_point_and_a_square_open_their_episode(page):
    for link in (".chart a[*|href*='episodes/_'] > *", ".heat td a[href*='episodes/_']"):
        page.locator(link).first.click()
        page.wait_for_url("**/episodes/_*")
        assert "500" in page.inner_text("h1")
        page.go_back()


def test_the_keyboard_alone_sorts_and_opens_an_episode(page, report):
    page.goto((report / "episodes.html").as_uri())
    for target in (
        "document.activeElement.textContent == 'Speedup'",
        "document.activeElement.matches('td a')",
    ):
        assert any(page.keyboard.press("Tab") or page.evaluate(target) for _ in range(30))
        page.keyboard.press("Enter")
    page.wait_for_url("**/episodes/_*")
    assert "500" in page.inner_text("h1")


def test_every_kind_of_page_fits_a_narrow_window_and_has_a_dark_theme(page, report):
    page.set_viewport_size({"width": 360, "height": 700})
    names = ["index", "episodes", "flagged", "episodes/unusable", "episodes/outage", "episodes/halfway"]
    for path in [*(report / f"{name}.html" for name in names), *report.glob("episodes/_*")]:
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
        assert (page.locator("img").count(), page.evaluate("window.ran")) == (0, None)
        for scheme, bright in (("dark", False), ("light", True)):
            page.emulate_media(color_scheme=scheme)
            red = int(re.findall(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
            assert (red > 128) == bright


def test_figures_are_saved_for_a_paper_with_names_as_text(report):
    for name in FIGURES:
        assert (report / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
        texts = "".join(ElementTree.parse(report / f"figures/{name}.svg").getroot().itertext())
        assert "_alpha" in texts and "</pre>" in texts


def test_every_link_leads_to_a_file_inside_the_report(report):
    for path in report.rglob("*.html"):
        for target in re.findall(r'(?:href|src)="(?!data:)([^"#]+)', path.read_text()):
            assert (path.parent / target).resolve().is_relative_to(report.resolve())
            assert (path.parent / target).is_file(), (path, target)


def test_a_refresh_rewrites_what_changed_and_removes_only_its_own_files(tmp_path, cli):
    run, out = tmp_path / "run", tmp_path / "site"
    journals = Journals(*((plan(name), []) for name in ("same", "grows", "goes")))
    journals.write(run)
    cli("report", run, "-o", out)
    (out / "episodes/mine.txt").write_text("a user's")
    before = (out / "episodes/same.html").stat().st_ino
    journals.journals["grows"] = [reply(1, text="a first thought")]
    journals.write(run)
    cli("report", run, "-o", out, "--where", "episode_id!=goes")
    assert sorted(os.listdir(out / "episodes")) == ["grows.html", "mine.txt", "same.html"]
    assert (out / "episodes/same.html").stat().st_ino == before
    assert "a first thought" in (out / "episodes/grows.html").read_text()


def test_watching_follows_a_sweep_to_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(site, "_POLL_S", 0.05)
    journals, index = Journals((plan("e"), [])), tmp_path / "site/index.html"
    writer = journals.write(tmp_path / "run")
    words = ["report", str(tmp_path / "run"), "-o", str(index.parent), "--watch"]
    watcher = threading.Thread(target=main, args=[words], daemon=True)
    watcher.start()
    while watcher.is_alive() and not index.exists():
        watcher.join(0.05)
    assert 'id="live"' in index.read_text()
    journals.journals["e"] = [bad_problem("it needs eight ranks")]
    writer.refresh(["e"])
    watcher.join(120)
    assert not watcher.is_alive()
    assert 'id="live"' not in index.read_text() and "it needs eight ranks" in index.read_text()


@pytest.mark.parametrize(("where", "count"), [([], 2), (["--where", "model=nobody"], 0)])
def test_a_bare_table_with_few_columns_or_no_rows_makes_a_report(bare, cli, tmp_path, where, count):
    path = bare([{"problem": "p", "status": "incorrect"}, {"problem": "q", "status": "error"}])
    cli("report", path, "-o", tmp_path / "site", *where)
    data = (tmp_path / "site/assets/data.js").read_text()
    assert len(json.loads(data[data.index("{") : -2])["pages"]) == count


def test_somebody_elses_site_is_not_overwritten(bare, cli, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    refusal = cli("report", bare([{"problem": "p", "status": "pending"}]), "-o", tmp_path, code=2)
    assert "is not a report" in refusal.err
    assert (tmp_path / "index.html").read_text() == "mine"


def test_the_command_that_reproduces_a_verdict_parses_to_its_settings():
    settings = EvalSettings(backend="cpp", trials=9, atol=1e-05, tf32=True, compile_baseline=False)
    row = {"settings": json.dumps(vars(settings)), "backend": "cpp", "precision": "fp32", "seed": 2**62}
    parser = argparse.ArgumentParser()
    add_eval_arguments(parser)
    args = vars(parser.parse_args(shlex.split(command(row, "a b.py", "k.py"))[2:]))
    parsed = EvalSettings(**{name: args[name] for name in vars(settings) if name in args})
    assert (args["problem"].name, parsed) == ("a b.py", dataclasses.replace(settings, seed=2**62))
