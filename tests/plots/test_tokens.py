"""The token view in a real browser: it shows the numbers that its menus name."""

import re

import pytest
from cases import ROAD, ROME

import locos_tl as lt

pytestmark = pytest.mark.process


@pytest.fixture(scope="module")
def model(checkpoint):
    return lt.load(checkpoint("llama", max_position_embeddings=9000), device="cpu")


def attribution(model, tokens=200):
    """Its answer has several tokens."""
    filler = ROAD * (50 * tokens // len(model.tokenizer.encode(ROAD * 100)) + 1)
    trial = lt.Trial(f"{filler}{ROME} {filler}It is", ROME, "marmalade")
    return lt.attribute(model, trial, teacher_force=True, max_new_tokens=1)


def open_view(page, folder, html):
    (folder / "view.html").write_text(f'<meta charset="utf-8">{html}', encoding="utf-8")
    page.goto((folder / "view.html").as_uri())


def read_out(view):
    """φ and attention of the token that was last pointed at."""
    words = view.locator(".readout").inner_text().rpartition(":")[2].replace(",", "").split()
    return [float(number) for number in words[1::2]]


def at_the_needle(found, **options):
    first = found.to_frame(**options).query("needle").iloc[0]
    return pytest.approx([first["phi"], first["attention"]], rel=0.01)


def colours(view):
    return view.locator(".text span").evaluate_all("spans => spans.map(x => x.style.background)")


@pytest.mark.parametrize("tokens", [4000, 8000])
def test_the_view_shows_the_librarys_numbers(page, model, tmp_path, tokens):
    found = attribution(model, tokens)
    assert len(found.tokens) > tokens
    html = found.to_html(heads=["L1H2", "L2H0"])
    open_view(page, tmp_path, html + html)
    view = page.locator(".locos-view").nth(1)
    assert "".join(view.locator(".needle").all_text_contents()).strip() == ROME
    view.locator(".needle").first.hover()
    assert read_out(view) == at_the_needle(found, heads=["L1H2", "L2H0"])

    view.locator("[name=head]").select_option(index=2)
    view.locator("[name=step]").select_option(index=2)
    view.locator("[name=measure]").select_option("attention")
    legend = [float(text) for text in view.locator(".legend span").all_text_contents()]
    assert legend[0] == 0
    assert legend[-1] == pytest.approx(float(found.pattern[2, 0, 1, 1:].max()), rel=0.01)
    assert page.locator("[name=measure]").first.input_value() == "φ"


def test_the_readout_follows_the_head_and_each_step(page, model, tmp_path):
    found = attribution(model)
    open_view(page, tmp_path, found.to_html(heads=["L1H2", "L2H0"]))
    page.locator(".needle").first.hover()
    page.locator("[name=head]").select_option(index=2)
    assert read_out(page) == at_the_needle(found, heads="L2H0")
    assert len(found.answer_tokens) > 2
    for step in range(len(found.answer_tokens)):
        page.locator("[name=step]").select_option(index=step + 1)
        assert read_out(page) == at_the_needle(found, heads="L2H0", step=step)


def test_after_back_the_colours_are_those_that_the_menus_name(page, model, tmp_path):
    open_view(page, tmp_path, attribution(model).to_html())
    at_first = colours(page)
    page.locator("[name=head]").select_option(index=3)
    page.locator("[name=measure]").select_option("attention")
    chosen = colours(page)
    assert chosen != at_first
    (tmp_path / "other.html").write_text("Another page")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    page.evaluate("new Promise(done => setTimeout(done, 100))")
    measure = page.locator("[name=measure]").input_value()
    assert colours(page) == {"attention": chosen, "φ": at_first}[measure]


@pytest.mark.process
def test_a_saved_view_reads_as_it_should(page, llama, tmp_path):
    trial = lt.Trial("So.\nNoor is in Rome.\nShe is in", "Noor is in Rome.", "Italy")
    view = lt.attribute(llama, trial, teacher_force=True, max_new_tokens=1)
    heads = [(layer, head) for layer in range(3) for head in range(4)]
    (tmp_path / "fragment.html").write_text(view.to_html(heads=heads), encoding="utf-8")
    view.save(tmp_path / "page.html", heads=heads)
    page.set_viewport_size({"width": 768, "height": 700})
    for name in ("fragment.html", "page.html"):
        page.goto((tmp_path / name).as_uri())
        assert page.inner_text(".caption").startswith("φ from each token toward 'Italy'")
        assert "first token is left out of the colour scale" in page.inner_text(".note")
    page.select_option("[name=measure]", index=1)
    page.select_option("[name=head]", index=1)
    page.select_option("[name=step]", index=1)
    assert re.match(r"attention .* step 0: .*: L0H0 \(LOCOS on this", page.inner_text(".caption"))
    page.locator(".text span").nth(view.tokens.index("\n")).hover(position={"x": 2, "y": 5})
    assert '"\\n"' in page.inner_text(".readout")
    menu = page.locator("[name=head]")
    assert menu.evaluate("(x) => x.scrollWidth <= x.clientWidth && x.offsetWidth < 500")
