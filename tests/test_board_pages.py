"""The tab and the report in Chromium, on real runs. Each test also fails on a console error or an outside request."""

import os
import re
import shutil
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from benchmarks.browser import address_of, chromium, tensorboard
from monitor import TrainerMon, open_run
from monitor.board.query import Query
from monitor.board.runs import FollowedRun
from monitor.board.summary import summary
from monitor.cli.main import main
from monitor.demo.trial import Trial
from monitor.shares import Share
from tests.generated import Rank
from tests.harness import REPOSITORY, Function, background, data, mlp, sgd, train
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)>"
#: The page's own answers come late. Those that match `link.hold` come only when let go, and `link.fail` never.
POOR_LINK = """(delay) => {
    const [ask, link] = [fetch, window.link = { hold: "^$", fail: "^$", held: [] }];
    fetch = async (url, options) => {
        const [isHeld, isLost] = [link.hold, link.fail].map((pattern) => RegExp(pattern).test(url));
        if (isLost) throw new TypeError("Failed to fetch");
        const answer = await ask(url, options);
        await new Promise((resolve, reject) => {
            isHeld ? link.held.push(resolve) : setTimeout(resolve, delay);
            options?.signal?.addEventListener("abort", reject);
        });
        return answer;
    };
}"""
VIEWS = ("Overview", "Layers", "Ranks", "Communication", "Alerts")


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    """`nan` is the newest, and so the one that the landing page shows."""
    folder = tmp_path_factory.mktemp("logs")
    for name, steps in [("sweep/healthy", 30), ("damaged", 2)]:
        model = mlp()
        with TrainerMon(output_dir=folder / name).monitor(model, optimizer := sgd(model)):
            train(model, optimizer, steps)
    (folder / "damaged/trainermon.json").write_text("{")

    model = nn.Sequential(mlp())
    model.add_module(MARKUP, Function(lambda _, x: x / 0))
    with TrainerMon(output_dir=folder / MARKUP).monitor(model, optimizer := sgd(model)):
        train(model, optimizer, 3, lambda model, step: model(data(step)).mean())

    list(Trial("float16_overflow", "gpt", {"output_dir": folder / "overflow"}).losses())
    list(Trial("slow_rank", "perceptron", {"output_dir": folder / "slow"}, 1, "forkserver").losses())
    return folder


@pytest.fixture(scope="module")
def planted(logs):
    trial = Trial("nan_in_forward", "gpt", {"output_dir": logs / "nan"})
    list(trial.losses())
    return trial.place, trial.fault.at


@pytest.fixture(scope="module")
def url(logs, planted):
    with tensorboard(logs, "--path_prefix=/team/board") as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@contextmanager
def watched(browser, address, answers_after_ms=0, **options):
    context = browser.new_context(viewport={"width": 1500, "height": 900}, **options)
    context.add_init_script(f"if (window !== top) ({POOR_LINK})({answers_after_ms})")
    page, problems = context.new_page(), []
    inside = (re.match(r"http://[^/]+/|file:.*?\.html", address)[0], "data:", "blob:")

    def admit(route):
        if route.request.url.startswith(inside):
            return route.continue_()
        problems.append(route.request.url)
        return route.abort()

    def hear(message):
        # TensorBoard's own page asks for its fonts without the path prefix.
        if message.type == "error" and "/font-roboto/" not in message.location["url"]:
            problems.append(message.text)

    context.route("**/*", admit)
    page.on("console", hear)
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: problems.append("a script ran") or dialog.dismiss())
    page.goto(address)
    try:
        yield page, page.frame_locator("iframe") if address.startswith("http") else page, problems
    finally:
        context.close()
    assert problems == []


def drawn(tab):
    expect(tab.locator("main")).to_have_attribute("aria-busy", "false")
    expect(tab.locator(".problem")).to_be_hidden()


def open_view(tab, title):
    tab.get_by_role("tab", name=title).click()
    drawn(tab)


def selection(page):
    return dict(re.findall(r"(?:p\.trainermon\.|#|&)(\w+)=([^&]*)", page.evaluate("decodeURIComponent(location.hash)")))


def drag(page, canvas, start, end):
    box = canvas.bounding_box()
    page.mouse.move(box["x"] + start * box["width"], box["y"] + 9)
    page.mouse.down()
    page.mouse.move(box["x"] + end * box["width"], box["y"] + 9, steps=3)
    page.mouse.up()


def nonfinite_pixels(tab):
    return tab.locator(".heatmap canvas").evaluate("""canvas => {
        const hex = getComputedStyle(document.documentElement).getPropertyValue("--nonfinite").trim();
        const wanted = [1, 3, 5].map(at => parseInt(hex.slice(at, at + 2), 16));
        const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.filter((_, at) => at % 4 === 0 && wanted.every((each, i) => data[at + i] === each)).length;
    }""")


def assert_shows_the_nan(tab, name, step):
    expect(tab.locator("aside h2")).to_have_text(name)
    expect(tab.locator("[aria-current]")).to_have_attribute("title", name)
    expect(tab.locator("aside .plot").first).to_have_attribute(
        "aria-label", re.compile(f"NaN or Inf from step {step}$")
    )
    assert nonfinite_pixels(tab) > 0


def test_a_nan_is_two_clicks_from_the_landing_page(browser, url, planted):
    name, step = planted
    with watched(browser, url) as (page, tab, _):
        page.get_by_role("tab", name="TrainerMon").click()
        expect(tab.locator(".verdict h2")).to_contain_text(f"Step {step}, rank 0: {name} produced the first NaN")
        tab.get_by_role("button", name=f"Show {name} at step {step}").click()
        assert_shows_the_nan(tab, name, step)
        link = page.url
    with watched(browser, link) as (_, tab, _):
        assert_shows_the_nan(tab, name, step)


def test_a_report_scrolls_to_the_layer_each_time_and_tells_an_unchecked_run_and_an_older_value(browser, tmp_path):
    deep = nn.Sequential(*[nn.Linear(6, 6) for _ in range(80)], Function(lambda _, x: x / 0))
    for name, model, steps, config in [("deep", deep, 3, {}), ("off", mlp(), 5, {"alerts": False})]:
        with TrainerMon(config, output_dir=name).monitor(model, optimizer := sgd(model)):
            train(model, optimizer, steps)
    assert main(["report", "deep", "-o", "deep.html"]) in (0, 1)
    with watched(browser, (tmp_path / "deep.html").as_uri()) as (_, tab, _):
        for _ in range(2):
            open_view(tab, "Overview")
            tab.get_by_role("button", name="Show 80 at step 0").click()
            expect(tab.locator("[aria-current]")).to_have_attribute("title", "80")
    assert main(["report", "off", "--with", "deep", "-o", "off.html"]) in (0, 1)
    with watched(browser, (tmp_path / "off.html").as_uri()) as (_, tab, _):
        expect(tab.locator(".verdict h2")).to_have_text("Not checked")
        expect(tab.locator(".series").first).to_contain_text("(step 2)")


def test_a_report_that_is_zoomed_past_the_end_of_the_other_run_draws_its_own_curves(browser, tmp_path):
    for name, steps in [("long", 40), ("short", 5)]:
        with TrainerMon(output_dir=name).monitor(model := mlp(), optimizer := sgd(model)) as mon:
            train(model, optimizer, steps)
            mon.log(loss_d=0.25)
    assert main(["report", "long", "--with", "short", "-o", "long.html"]) in (0, 1)
    with watched(browser, (tmp_path / "long.html").as_uri() + "#view=overview&first=20&last=39") as (_, tab, _):
        drawn(tab)
        expect(tab.locator(".series").first).to_contain_text("loss_d0.25")
        expect(tab.locator(".series").last).to_contain_text("step_seconds")
        expect(tab.locator(".series").last).not_to_contain_text("short")


def test_a_crash_is_told_and_legends_say_which_steps_and_curves_they_stand_for(browser, tmp_path):
    model = nn.Sequential(*[nn.Linear(6, 6) for _ in range(20)])
    optimizer = torch.optim.SGD([{"params": each.parameters(), "lr": (i + 1) / 1e3} for i, each in enumerate(model)])
    config = {"output_dir": "run", "targets": ["3"], "write_every": 1, "alerts": False}
    with pytest.raises(ValueError, match="shard"), TrainerMon(config).monitor(model, optimizer) as mon:
        train(model, optimizer, 11)
        mon.log(val_loss=0.25)
        train(model, optimizer, 289)
        raise ValueError("no such shard")
    with tensorboard(tmp_path / "run") as url, watched(browser, address_of(url, view="overview")) as (_, tab, _):
        expect(tab.locator(".verdict")).to_contain_text("Then rank 0 raised ValueError: no such shard")
        expect(tab.locator(".series").nth(0)).to_contain_text("val_loss0.25 (step 10)")
        expect(tab.locator(".series").nth(2)).to_contain_text("lr/190.02and 9 more")
        open_view(tab, "Layers")
        tab.locator(".heatmap canvas").click(position={"x": 5, "y": 5})
        for kind in ("grad", "activation"):
            tab.get_by_label("Kind").select_option(kind)
            expect(tab.locator("aside h3").first).to_contain_text(f"{kind} rms")
            expect(tab.locator("aside h2")).to_have_text("3")
        expect(tab.locator("aside .series").first).to_contain_text("(steps 0 to 1)")


def test_a_crash_is_told_under_a_verdict_about_something_else(browser):
    config = {"output_dir": "run", "alerts": {"thresholds": {"overview/lr": {"above": 0}}}}
    with pytest.raises(KeyError), TrainerMon(config).monitor(model := mlp(), optimizer := sgd(model)):
        train(model, optimizer)
        raise KeyError("label")
    assert main(["report", "run", "-o", "report.html"]) == 0
    with watched(browser, Path("report.html").absolute().as_uri()) as (_, tab, _):
        expect(tab.locator(".verdict")).to_contain_text(re.compile("above the limit.*Then rank 0 raised KeyError"))


def test_the_number_of_nans_is_shown_as_a_number(browser, url, logs, planted):
    name, step = planted
    [nans] = open_run(logs / "nan").stats("activation", name, steps=step)["nans"].to_pylist()
    address = address_of(url, run="nan", view="layers", kind="activation", stat="nans", name=name, step=step)
    with watched(browser, address) as (_, tab, _):
        expect(tab.locator("aside .series b").first).to_have_text(f"{nans:,.0f}")


def test_new_steps_appear_and_the_zoom_stays(browser, tmp_path):
    model = mlp()
    with TrainerMon(output_dir="live", alerts={"long_pause": False}).monitor(model, optimizer := sgd(model)) as mon:
        train(model, optimizer, 40)
        mon.flush()
        with tensorboard(tmp_path / "live") as url, watched(browser, address_of(url, view="layers")) as (page, tab, _):
            expect(tab.locator(".status")).to_contain_text("Live · step 39")
            drawn(tab)
            tab.locator("body").evaluate("() => window.wasNotReloaded = true")
            drag(page, tab.locator(".heatmap canvas"), 0.26, 0.51)
            expect(tab.get_by_label("last step")).to_have_value("20")

            train(model, optimizer, 20)
            expect(tab.locator(".status")).to_contain_text("Live · step 59")
            assert [selection(page)[key] for key in ("first", "last")] == ["10", "20"]
            tab.get_by_role("application").press("End")
            expect(tab.locator(".readout")).to_contain_text("step 20:")

            tab.get_by_role("button", name="All").click()
            drawn(tab)
            train(model, optimizer, 10)
            expect(tab.locator(".tick").last).to_have_text("60")
            assert tab.locator("body").evaluate("() => window.wasNotReloaded")


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("run", ["nan", "slow"])
def test_every_view_draws_in_tensorboards_theme(browser, url, run, theme):
    with watched(browser, address_of(url, run=run), color_scheme=theme) as (_, tab, _):
        for title in VIEWS:
            open_view(tab, title)
            expect(tab.locator("main .card, main .empty").first).to_be_visible()
        red = int(re.findall(r"\d+", tab.locator("body").evaluate("body => getComputedStyle(body).color"))[0])
        assert (red > 128) == (theme == "dark")


def test_a_healthy_run_says_so_and_empty_views_are_explained(browser, url):
    with watched(browser, address_of(url, run="sweep/healthy")) as (_, tab, _):
        expect(tab.locator(".verdict h2")).to_have_text("Healthy")
        for title, words in [("Ranks", "no ranks to compare"), ("Communication", "No collectives")]:
            open_view(tab, title)
            expect(tab.locator(".empty")).to_contain_text(words)
        open_view(tab, "Layers")
        assert nonfinite_pixels(tab) == 0
        tab.get_by_label("Search layers").fill("nothing")
        expect(tab.locator(".empty")).to_contain_text("No layer matches “nothing”")


def test_the_slow_rank_comes_first_and_is_waited_for(browser, url, logs):
    (culprit,) = open_run(logs / "slow").diagnose().ranks
    with watched(browser, address_of(url, run="slow", view="ranks")) as (_, tab, _):
        expect(tab.locator(".labels .name").first).to_have_text(f"rank {culprit}")
        expect(tab.locator("table").first.locator("td").first).to_have_text(f"rank {culprit}")
        expect(tab.locator("table").last).to_contain_text("ended")
        open_view(tab, "Communication")
        expect(tab.locator(".totals")).to_contain_text(f"{len(open_run(logs / 'slow').collectives(ranks=0)):,} calls")


def test_ranks_that_are_copied_one_by_one_are_compared_from_the_start(logs):
    shutil.copytree(logs / "slow", "copy", ignore=shutil.ignore_patterns("rank[1-9]"))
    assert summary(run := FollowedRun(Path("copy")), Query(run="copy"))["ranks"] == [0]
    shutil.copytree(logs / "slow", "copy", dirs_exist_ok=True)
    assert summary(run, Query(run="copy"))["verdict"]["rule"] == "straggler"


def test_effects_are_folded_under_their_cause(browser, url):
    with watched(browser, address_of(url, run="overflow", view="alerts")) as (_, tab, _):
        effect = tab.locator(".verdict .alert").first
        expect(tab.locator(".verdict h2")).to_contain_text("produced the first")
        expect(effect).to_be_hidden()
        tab.get_by_text("of this cause").click()
        expect(effect).to_be_visible()


def test_the_keyboard_reaches_views_folds_and_curves_of_a_slow_server(browser, url, logs):
    first = open_run(logs / "nan").stats("activation", steps=0).to_pylist()[0]
    with watched(browser, address_of(url, run="nan"), answers_after_ms=300) as (page, tab, _):
        drawn(tab)
        tab.get_by_role("tab", name="Overview").press("ArrowRight")
        heatmap = tab.get_by_role("application")
        heatmap.press("Home")
        expect(tab.locator(".readout")).to_contain_text(f"{first['name']}, step 0: ")
        shown = float(re.search(r": ([\d.e-]+)", tab.locator(".readout").text_content())[1])
        assert shown == pytest.approx(first["rms"], rel=1e-3)
        heatmap.press("Enter")
        expect(tab.locator("aside h2")).to_have_text(first["name"])

        rows = tab.locator(".labels > div")
        for _ in range(rows.evaluate_all("rows => rows.findIndex(row => row.title === 'blocks')")):
            heatmap.press("ArrowDown")
        heatmap.press("Space")
        expect(tab.locator(".labels [title^='blocks.']")).to_have_count(0)
        tab.get_by_label("Search layers").fill("1 UP")
        expect(rows).to_have_count(1)
        page.go_back()
        expect(tab.get_by_role("tab", name="Overview")).to_have_attribute("aria-selected", "true")


def set_link(tab, hold="^$", fail="^$"):
    tab.locator("body").evaluate("(_, patterns) => void Object.assign(link, patterns)", {"hold": hold, "fail": fail})


def until_held(tab):
    tab.locator("body").evaluate("async () => { while (!link.held.length) await new Promise(requestAnimationFrame) }")


def let_go(tab):
    set_link(tab)
    tab.locator("body").evaluate("() => link.held.splice(0).forEach((resolve) => resolve())")


def test_a_choice_shows_at_once_and_never_over_another_runs_data(browser, url):
    with watched(browser, address_of(url, run="nan")) as (_, tab, _):
        drawn(tab)
        set_link(tab, hold="^runs|run=sweep")
        until_held(tab)  # a poll, which is never answered
        tab.get_by_label("Run", exact=True).select_option("sweep/healthy")
        expect(tab.locator(".verdict")).to_be_hidden()
        expect(tab.locator(".status")).to_be_empty()
        tab.get_by_role("tab", name="Alerts").click()
        expect(tab.get_by_role("tab", name="Alerts")).to_have_attribute("aria-selected", "true")
        set_link(tab)
        tab.locator("body").evaluate("() => link.held.pop()()")
        expect(tab.locator(".verdict h2")).to_have_text("Healthy")


def test_a_click_on_the_old_map_keeps_the_new_kind_and_a_late_answer_is_dropped(browser, url):
    with watched(browser, address_of(url, run="nan", view="layers")) as (page, tab, _):
        drawn(tab)
        set_link(tab, hold="kind=grad")
        tab.get_by_label("Kind").select_option("grad")
        tab.locator(".heatmap canvas").click(position={"x": 5, "y": 5})
        assert [selection(page)[key] for key in ("kind", "name")] == ["grad", "tokens.weight"]
        let_go(tab)
        drawn(tab)

        set_link(tab, hold="kind=weight", fail="module=")
        tab.get_by_label("Kind").select_option("weight")
        expect(tab.locator(".problem")).to_be_visible()
        set_link(tab)
        tab.get_by_label("Run", exact=True).select_option("sweep/healthy")
        drawn(tab)
        let_go(tab)
        page.wait_for_timeout(300)
        assert tab.locator(".labels > div").first.get_attribute("title") == "0"


def test_an_outage_keeps_the_view_and_what_is_typed(browser, url):
    with watched(browser, address_of(url, run="nan", view="layers")) as (_, tab, _):
        drawn(tab)
        set_link(tab, fail=".")
        expect(tab.locator(".problem")).to_contain_text("TensorBoard does not answer")
        tab.get_by_label("Search layers").press_sequentially("1 up", delay=30)
        expect(tab.locator(".labels > div")).to_have_count(1)


def test_a_lost_style_sheet_is_fetched_again(browser, url):
    with watched(browser, f"{url}#trainermon") as (page, tab, problems):
        drawn(tab)
        page.route("**/page/style.css", lambda route: route.abort(), times=1)
        page.reload()
        drawn(tab)
        assert "ERR_FAILED" in problems.pop()


def test_a_double_click_only_zooms_out(browser, url):
    with watched(browser, address_of(url, run="slow", view="ranks", first=10, last=30)) as (page, tab, _):
        drawn(tab)
        # In one go, as a busy machine could make two clicks of it.
        tab.locator(".heatmap canvas").evaluate("""canvas => {
            canvas.setPointerCapture = () => {};
            const { x, y } = canvas.getBoundingClientRect();
            for (const type of ["pointerdown", "pointerup", "pointerdown", "pointerup", "dblclick"])
                canvas.dispatchEvent(new PointerEvent(type, { clientX: x + 50, clientY: y + 5 }));
        }""")
        page.wait_for_timeout(400)
        assert selection(page) == {"run": "slow", "view": "ranks"}


def test_two_runs_share_the_curves(browser, url, planted):
    with watched(browser, address_of(url, run="nan")) as (page, tab, _):
        drawn(tab)
        tab.get_by_label("Overlay").select_option("sweep/healthy")
        expect(tab.locator(".series").first).to_contain_text(re.compile("nan: loss.*sweep/healthy: loss"))
        assert selection(page)["other"] == "sweep/healthy"
        tab.get_by_label("Run", exact=True).select_option("slow")
        tab.get_by_label("Overlay").select_option("nan")
        expect(tab.locator(".series").first.locator("span:has(.broken)")).to_have_text(
            f"nan: NaN or Inf, first drawn at step {planted[1]}"
        )


def assert_markup_is_text(tab):
    tab.get_by_role("button", name=f"Show {MARKUP} at step 0").click()
    expect(tab.locator("aside h2")).to_have_text(MARKUP)
    for title in VIEWS:
        open_view(tab, title)
        expect(tab.locator("img")).to_have_count(0)


def test_markup_in_a_name_stays_text(browser, url):
    with watched(browser, address_of(url, run=MARKUP)) as (_, tab, _):
        expect(tab.get_by_label("Run", exact=True)).to_have_value(MARKUP)
        assert_markup_is_text(tab)


def test_a_damaged_run_is_explained_and_the_others_still_open(browser, url):
    with watched(browser, address_of(url, run="damaged")) as (_, tab, problems):
        expect(tab.locator(".problem")).to_contain_text("trainermon.json")
        tab.get_by_label("Run", exact=True).select_option("sweep/healthy")
        expect(tab.locator(".verdict h2")).to_have_text("Healthy")
        tab.get_by_label("Overlay").select_option("damaged")
        expect(tab.locator(".problem")).to_contain_text("trainermon.json")
        expect(tab.locator(".verdict h2")).to_be_visible()
        problems[:] = [each for each in problems if "422" not in each]


def report_of(run, *options):
    """Of a copy that is then deleted, so the file has nothing to fall back on."""
    copy = shutil.copytree(run, Path(run.name))
    assert main(["report", str(copy), "-o", "report.html", *options]) == 0
    shutil.rmtree(copy)
    return Path("report.html").absolute().as_uri()


def test_a_report_shows_the_same_offline(browser, logs, planted):
    name, step = planted
    address = report_of(logs / "nan", "--with", str(logs / "sweep/healthy"))
    with watched(browser, address, offline=True) as (page, _, _):
        expect(page.locator(".series").first).to_contain_text(re.compile("nan: loss.*healthy: loss"))
        page.get_by_role("button", name=f"Show {name} at step {step}").click()
        assert_shows_the_nan(page, name, step)
        page.reload()
        assert_shows_the_nan(page, name, step)
        page.go_back()
        expect(page.get_by_label("Overlay")).to_have_value(re.compile("healthy"))


def test_a_report_has_every_view_of_a_job(browser, logs):
    with watched(browser, report_of(logs / "slow"), offline=True) as (page, _, _):
        for title in VIEWS:
            open_view(page, title)
            expect(page.locator("main .card").first).to_be_visible()
            expect(page.locator(".empty")).to_have_count(0)
        step = open_run(logs / "slow").diagnose().step
        page.locator(".verdict > .primary").click()
        open_view(page, "Communication")
        calls = open_run(logs / "slow").collectives(ranks=0, steps=range(max(0, step - 30), step + 31))
        expect(page.locator(".totals")).to_contain_text(f"{len(calls):,} calls")
        expect(page.get_by_text("ignore the zoom")).to_have_count(0)
        page.get_by_label("last step").fill(str(step))
        for title in ("Ranks", "Communication"):
            open_view(page, title)
            expect(page.get_by_text("ignore the zoom")).to_be_visible()

        page.set_viewport_size({"width": 420, "height": 800})
        open_view(page, "Ranks")
        expect(page.get_by_role("tab", name="Alerts")).to_be_in_viewport(ratio=0.99)
        assert page.locator(".map").evaluate("card => card.scrollWidth <= card.clientWidth")


def test_markup_in_a_report_stays_text(browser, logs):
    with watched(browser, report_of(logs / MARKUP), offline=True) as (page, _, _):
        assert page.title() == f"{MARKUP} - TrainerMon"
        assert_markup_is_text(page)


def test_overview_follows_the_job_after_a_click_and_tells_of_a_pause_and_a_kill(browser, tmp_path):
    command = """
        import time
        from monitor import TrainerMon
        from tests.harness import mlp, sgd, train
        mon = TrainerMon(output_dir="live", alerts={"long_pause": {"seconds": 1}})
        mon.monitor(model := mlp(), optimizer := sgd(model))
        train(model, optimizer, 20)
        time.sleep(300)
    """
    Path("train.py").write_text(textwrap.dedent(command))
    with (
        background([sys.executable, "train.py"], env=os.environ | {"PYTHONPATH": str(REPOSITORY)}) as job,
        tensorboard(tmp_path) as url,
        watched(browser, address_of(url, step=5)) as (_, tab, _),
    ):
        expect(tab.locator(".verdict h2")).to_have_text("Paused")
        expect(tab.locator(".verdict")).to_contain_text("train.py[8] <module>")
        expect(tab.locator(".status")).to_contain_text("Paused · step 19")
        expect(tab.locator(".at").first).to_have_text("step 19")
        job.terminate()
        expect(tab.locator(".verdict h2")).to_have_text("Stopped without closing")
        expect(tab.locator(".verdict")).to_contain_text("SIGTERM ended the job.")


def test_a_warning_tells_of_the_error_that_it_led_to_and_of_a_kill(browser, tmp_path):
    growth = iter(1.25 ** torch.arange(60))
    model = nn.Sequential(mlp(), Function(lambda _, x: (x * next(growth)).half()))
    with TrainerMon(output_dir="creep/run").monitor(model, optimizer := sgd(model, lr=1e-3)):
        train(model, optimizer, 60, lambda model, step: model(data(step)).float().mean() / 1.25**step)
    for path in [*Path("creep").rglob("ended"), *Path("creep").rglob("heartbeat.json")]:
        path.unlink()
    for path in Path("creep").rglob("*.arrows"):
        os.utime(path, (0, 0))
    with watched(browser, report_of(tmp_path / "creep/run")) as (page, _, _):
        expect(page.locator(".verdict.error .rule")).to_contain_text("warningnear_overflow")
        expect(page.locator(".verdict")).to_contain_text(re.compile("It led to error Step .* first Inf.*It was killed"))
        expect(page.locator(".count.error")).to_be_visible()
        effects = re.search(r"\d+ effects?(?= follow)", page.locator(".verdict").text_content())[0]
        open_view(page, "Alerts")
        expect(page.locator(".verdict > details > summary")).to_have_text(f"{effects} of this cause")


def train_and_leave_early(rank, first):
    with TrainerMon(output_dir="run").monitor(model := mlp(), optimizer := sgd(model), step=first):
        train(model, optimizer, 5 - 2 * rank * bool(first))
        if not (rank or first):
            model(data(0))


def test_overview_tells_of_resumes_and_of_ranks_that_its_curves_lack(browser, tmp_path):
    for first in (0, 5):
        on_ranks(2, train_and_leave_early, first)
        assert first or summary(FollowedRun(Path("run")), Query(run="run"))["remarks"] == []
    assert main(["report", "run", "-o", "run.html"]) == 0
    with watched(browser, (tmp_path / "run.html").as_uri()) as (_, tab, _):
        expect(tab.locator(".page > small")).to_have_text(
            "A resume or new stage began at step 5. From step 8 on, the job's curves lack rank 1."
        )


def readout_after(tab, *keys):
    drawn(tab)
    for key in keys:
        tab.get_by_role("application").press(key)
    return tab.locator(".readout").text_content()


def test_of_two_ranks_the_odd_one_comes_first_and_a_third_that_wrote_nothing_has_a_row(browser, tmp_path):
    for number in (0, 1):
        rank = Rank(number, 3, folder="pair/run")
        for step in range(12):
            is_odd = number == 1 and step >= 8
            rank.write(step, data_wait_seconds=0.5 if is_odd else 0.01, speed=1 if is_odd else 4)
        rank.end()
    with watched(browser, report_of(tmp_path / "pair/run") + "#view=ranks") as (page, _, _):
        for tag, factor in [("data_wait_seconds", "50"), ("speed", "0.25")]:
            page.get_by_label("Quantity").select_option(f"overview/{tag}")
            assert re.match(rf"rank 1, step 11: .* \(.{factor} of usual\)", readout_after(page, "End"))
        expect(page.locator(".labels .name")).to_have_text(["rank 1", "rank 0", "rank 2 (no value)"])
        expect(page.locator(".status")).to_contain_text("3 ranks, 2 recorded")


def colours_along_the_first_row(tab, steps):
    """For each of the steps in view, how many colours a patch in its middle has. One that is not painted has none."""
    return tab.locator(".heatmap canvas").evaluate(
        """(canvas, steps) => Array.from({ length: steps }, (_, step) => {
            const { data } = canvas.getContext("2d").getImageData(((step + 0.5) * canvas.width) / steps - 2, 4, 4, 4);
            return new Set(new Uint32Array(data.buffer).filter(Boolean)).size;
        })""",
        steps,
    )


def test_a_dead_layer_is_held_against_its_past_and_zeros_and_unmeasured_steps_have_their_own_look(browser, tmp_path):
    model = nn.Sequential(mlp()[0], nn.ReLU(), nn.Linear(16, 3))
    alerts = {"thresholds": {"overview/mine": {"above": 0}}}
    with TrainerMon(output_dir="dead/run", every=2, alerts=alerts).monitor(model, optimizer := sgd(model)) as mon:
        train(model, optimizer, 24)
        mon.log(mine=1)
        nn.init.constant_(model[0].bias, -100)
        train(model, optimizer, 70)
    with watched(browser, report_of(tmp_path / "dead/run") + "#view=layers&search=1&first=20&last=27") as (page, _, _):
        expect(page.locator(".legend")).to_contain_text("exactly 0")
        assert colours_along_the_first_row(page, 8) == [1, 1, 1, 0, 2, 2, 2, 2]
        for first, last, history in [(10, 70, "10 to 22"), (50, 70, "0 to 22"), (0, 93, "0 to 22")]:
            page.evaluate(f"location.hash = 'view=layers&search=1&scale=relative&first={first}&last={last}'")
            expect(page.get_by_label("first step")).to_have_value(str(first))
            assert readout_after(page, "End").endswith(": 0")
            expect(page.locator(".legend")).to_contain_text(f"median in steps {history}")


def test_a_parameter_has_one_colour_in_every_chart(browser, tmp_path):
    rank = Rank(0, 1, folder="orders/run")
    keys = [("grad", "0.weight"), ("grad", "0.bias"), ("grad_local", "0.bias"), ("grad_local", "0.weight")]
    rank.write(0, [(*key, Share(0, 1), [1.0]) for key in keys], loss=1)
    rank.end()
    with watched(browser, report_of(tmp_path / "orders/run") + "#view=layers&name=0.weight") as (page, _, _):
        expect(swatches := page.locator("aside .series i")).to_have_count(4)
        pairs = swatches.evaluate_all("all => all.map(each => each.nextSibling.data + each.style.borderTopColor)")
        assert len(set(pairs)) == 2
