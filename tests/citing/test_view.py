"""The view of `cite`, in a real browser."""

import pytest
from playwright.sync_api import expect

import locos_tl as lt

pytestmark = pytest.mark.process
SCRIPT = "</script><img src=x onerror=window.ran=1>"
CUT_OFF = """view => [view, ...view.querySelectorAll("div, blockquote")].filter(
    x => x.scrollHeight > x.clientHeight + 1 || x.scrollWidth > x.clientWidth + 1
        || x.getBoundingClientRect().right > window.innerWidth).length"""


@pytest.fixture
def found(page, models, tmp_path, monkeypatch):
    monkeypatch.setattr("locos_tl.citing.citations.LEAST_SHARE", -1e9)  # as # cancels %
    documents = [{"id": SCRIPT, "title": "x" * 300, "text": f"It is {SCRIPT}. See #. Or %."}]
    reply = f"A\n\nB\n\n{SCRIPT}" + "\n\nmore" * 12
    found = lt.cite(models("hand_set"), "Go\n", reply, documents=documents)
    found.save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    return found


def test_a_statement_shows_its_sources_on_one_scale_and_a_click_holds_it(page, found):
    statements = page.locator(".statement")
    assert statements.all_text_contents() == found.statements
    assert page.locator(".source").all_text_contents() == found.sources
    highest = float(found.scores.max())
    assert float(page.locator(".legend span").nth(4).inner_text()) == pytest.approx(highest, 0.01)
    for index, source in enumerate(["See #.", "Or %."]):
        statements.nth(index).hover()
        expect(page.locator("blockquote")).to_have_text([source])
        assert SCRIPT in page.locator(".readout").inner_text()
    for index in range(3):
        statements.nth(index).focus()
        colours = page.locator(".source").evaluate_all("all => all.map(x => x.style.background)")
        shown = [float(colour.strip(")").split()[-1]) for colour in colours]
        assert shown == pytest.approx((0.6 * found.scores[index] / highest).clamp(0), abs=0.01)
    assert page.locator(".mark").nth(2).inner_text() == "[unsupported]"
    assert page.locator(".quotes b").inner_text().startswith("Unsupported")

    statements.nth(0).click()
    statements.nth(1).hover()
    assert page.locator("blockquote").all_text_contents() == ["See #."]
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    assert page.locator("blockquote").all_text_contents() == ["Or %."]


@pytest.mark.parametrize("width", [1280, 768])
def test_no_text_is_cut(page, found, width):
    page.set_viewport_size({"width": width, "height": 600})
    for index in (0, len(found.statements) - 1):
        page.locator(".statement").nth(index).click()
        assert page.locator(".locos-citations").evaluate(CUT_OFF) == 0


def test_passing_over_a_statement_keeps_the_chosen_one(page, found):
    statements = page.locator(".statement")
    statements.nth(0).hover()
    statements.nth(1).hover()
    page.mouse.move(0, 0)
    page.wait_for_timeout(300)
    expect(page.locator(".chosen")).to_have_text("A")


def test_the_keyboard_goes_to_a_source_and_back(page, found):
    page.evaluate("document.addEventListener('keydown', e => window.leaked ||= e.key == 'Enter')")
    for key in ("Tab", "Tab", "Enter", "Tab", "Enter"):
        page.keyboard.press(key)
    assert page.evaluate("document.activeElement.textContent") == "Or %."
    page.keyboard.press("Escape")
    assert page.evaluate("[document.activeElement.textContent, window.leaked]") == ["B", False]


def test_markdown_shows_as_it_is_meant(page, models, tmp_path):
    reply = "## Go\nIt is **red. Very** red, *so* `a**b**` 2 * 3 * 4 ![x](http://a.b/c)."
    lt.cite(models("hand_set"), "So #.\n", reply).save(tmp_path / "page.html")
    page.goto((tmp_path / "page.html").as_uri())
    shown = ["Go", "It is red.", "Very red, so a**b** 2 * 3 * 4 ![x](http://a.b/c)."]
    assert " ".join(page.locator(".statement").all_inner_texts()) == " ".join(shown)
    assert "not that it is true" in page.inner_text("body")
