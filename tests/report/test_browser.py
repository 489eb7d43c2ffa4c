"""report.html in Chromium."""

import shutil

import pytest

from hybridkv_checks import write_report
from tests.report.samples import SHOWN, one_of_each

pytestmark = pytest.mark.slow

_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
_CONTRAST = """node => {
  const light = colour => {
    const [r, g, b] = colour.match(/[\\d.]+/g).map(v => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  let back = node;
  while (getComputedStyle(back).backgroundColor == "rgba(0, 0, 0, 0)") back = back.parentElement;
  const ratio = light(getComputedStyle(node).color) / light(getComputedStyle(back).backgroundColor);
  return Math.max(ratio, 1 / ratio);
}"""


@pytest.fixture(scope="module")
def reports():
    return one_of_each()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_FLAGS)


@pytest.fixture(scope="module")
def show(browser, reports, tmp_path_factory):
    page, events = browser.new_page(offline=True), []
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def show(name, width=1100):
        write_report(reports[name], folder := tmp_path_factory.mktemp(name))
        events.clear()
        page.set_viewport_size({"width": width, "height": 700})
        page.goto(address := (folder / "report.html").as_uri())
        assert events == [address]
        assert page.locator(".undrawn, script, img").count() == 0
        return page

    return show


def boxes(page, selector):
    script = "nodes => nodes.map(node => node.getBoundingClientRect().toJSON())"
    return page.locator(selector).evaluate_all(script)


def test_each_page_leads_with_its_verdict_and_can_be_read_on_a_phone(show, reports):
    for name, report in reports.items():
        page = show(name, width=360)
        assert page.inner_text("body").startswith(report.verdict.upper())
        page.evaluate("document.querySelectorAll('details').forEach(node => node.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, name
        backgrounds = set()
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            words = page.locator("h1 b, p, .pill, th, td, pre, .entries span")
            assert min(words.evaluate_all(f"nodes => nodes.map({_CONTRAST})")) >= 4.5, name
        assert len(backgrounds) == 2


def test_text_stays_text(show):
    page = show("hostile")
    assert page.title() == "FAIL: hybridkv verify-transfer"
    for selector in (".summary", ".finding li", ".hint", "#checks th", "#requests .wide"):
        assert page.text_content(selector) == SHOWN


def test_the_heat_map_marks_what_differs_and_nothing_else(show):
    page = show("verify-transfer")
    script = "nodes => nodes.map(node => node.title)"
    assert page.locator(".heat i:not(.h0)").evaluate_all(script) == [
        "k, rank 1, head 1: 3 of 27 values differ",
        "ssm, rank 1, head 2: 1 of 6 values differ",
        "k, rank 1, token 4: 3 of 3 values differ",
        "ssm, rank 1, row 0: 1 of 6 values differ",
    ]
    assert page.locator(".by-head .heat i").count() == 2 + 2 + 4 + 2 + 2 + 4
    assert all(box["width"] >= 2 and box["height"] for box in boxes(page, ".heat i"))


def test_pages_are_drawn_to_scale(show, reports):
    page, engines = show("layout"), reports["layout"].evidence["engines"]
    drawn = [box["width"] for box in boxes(page, ".bar .mixed, .bar .p-ssm")]
    sizes = []
    for plan in engines.values():
        attention, state = (group["pages"][0] for group in plan["groups"])
        sizes += [attention["page_bytes"], state["parts"][-1]["bytes"]]
    assert drawn == pytest.approx([drawn[0] * size / sizes[0] for size in sizes], abs=1)
    assert drawn[0] > 900


def test_the_offending_entry_is_marked_in_its_row(show):
    column, scheduler, kernel = show("scan-tables").inner_text(".entries .offending").split()
    assert (column, kernel) == ("2", "0") and int(scheduler) > 0


def test_the_fault_table_tells_caught_from_missed(show):
    assert show("selftest").locator("#faults .pill").all_inner_texts() == ["caught", "missed"]


def test_a_sweep_has_intervals_and_answers_side_by_side(show):
    page = show("sweep")
    assert "stood in" in page.inner_text("header")
    gates = page.locator(".gates span:nth-child(3) .pill").all_inner_texts()
    assert gates == ["confirmed", "unconfirmed", "fail"]
    plot, interval = boxes(page, ".scores")[2], boxes(page, ".interval.pair")[2]
    ends = [(interval[side] - plot["left"]) / plot["width"] for side in ("left", "right")]
    assert ends == pytest.approx([0.63, 0.67], abs=0.005)
    drops, margins = boxes(page, ".difference .interval"), boxes(page, ".difference .beyond")
    assert drops[0]["left"] > margins[0]["right"] > drops[2]["right"]
    answers = "article:last-child .answer pre"
    assert page.locator(answers).all_text_contents() == ["#### 18", SHOWN]
    left, right = boxes(page, answers)
    assert left["top"] == right["top"] and 0 < left["right"] < right["left"]
