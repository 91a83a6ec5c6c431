import pytest
from playwright.sync_api import expect

from tests.browser.driving import go_to, settle

# Pairs of texts that are drawn over each other, and texts that run off the side. Wide charts scroll by themselves.
CLASHES = """() => {
  const main = document.querySelector('[data-testid=stMain]'), texts = [];
  for (const node of main.querySelectorAll('p, h2, h3, svg text')) {
    const box = node.getBoundingClientRect();
    const slanted = /rotate\\((?!0|-?90)/.test(node.getAttribute('transform') || '');
    if (box.width > 1 && !slanted && node.textContent.trim() && node.checkVisibility()) texts.push([node, box]);
  }
  const cut = ([node, box]) => !node.closest('[class*=st-key-wide]') && (box.left < -1 || box.right > innerWidth + 1);
  const found = texts.filter(cut).map(([node]) => [node.textContent]);
  texts.forEach(([a, one], index) => texts.slice(index + 1).forEach(([b, other]) => {
    const across = Math.min(one.right, other.right) - Math.max(one.left, other.left);
    const down = Math.min(one.bottom, other.bottom) - Math.max(one.top, other.top);
    if (across > 2 && down > 4 && !a.contains(b)) found.push([a.textContent, b.textContent]);
  }));
  return found;
}"""


def test_the_formats_and_thresholds_are_in_view_on_a_small_laptop(page, address):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(f"{address}/?source=example:transformer")
    for field in (page.get_by_test_id("stMultiSelect"), *(page.get_by_test_id("stNumberInput").nth(n) for n in (0, 1))):
        expect(field).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize(
    "path",
    [
        *(
            f"/{name}?source=example:transformer"
            for name in ("", "Timeline", "Op_types", "Heatmaps", "Trade_offs", "Fix")
        ),
        "/Model_run?source=run:example:transformer",
        "/Training?source=example:training",
        "/Tensor_history?source=example:history",
        "/Gradient_check",
        "/Compare",
        "/Stability",
    ],
)
def test_nothing_overlaps_on_a_phone(page, address, path):
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(address + path)
    expect(page.get_by_role("heading").last).to_be_attached()
    settle(page)
    settle(page)
    assert page.evaluate(CLASHES) == []


def test_home_s_first_screen_has_the_upload_form_and_a_question_that_leads_to_its_own(page, address):
    page.set_viewport_size({"width": 1280, "height": 800})
    page.goto(address)
    question = page.get_by_role("link", name="Why is my ONNX model NaN?")
    for part in (page.get_by_test_id("stFileUploaderDropzone"), question):
        expect(part).to_be_in_viewport(ratio=1)
    question.click()
    expect(page.get_by_text("or an .onnx or .pt2 file")).to_be_visible()


# Each text whose contrast with all that lies behind it is under 4.5, by WCAG's formula. Tiles have their own colours.
FAINT_TEXTS = """() => {
  const pen = document.createElement('canvas').getContext('2d', {willReadFrequently: true});
  const paint = (colour, opacity) => { pen.globalAlpha = opacity; pen.fillStyle = colour; pen.fillRect(0, 0, 1, 1); };
  const luminance = () => [...pen.getImageData(0, 0, 1, 1).data].slice(0, 3)
    .map(byte => byte / 255).map(c => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4)
    .reduce((sum, c, index) => sum + c * [0.2126, 0.7152, 0.0722][index], 0);
  const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    const text = walker.currentNode.data, node = walker.currentNode.parentElement;
    const isShown = node.checkVisibility({visibilityProperty: true}) && node.getBoundingClientRect().width > 1;
    if (!/\\w/.test(text) || !isShown || node.closest('.treemaplayer, :disabled, [translate=no]')) continue;
    const lineage = [];
    for (let ancestor = node; ancestor; ancestor = ancestor.parentElement) lineage.unshift(getComputedStyle(ancestor));
    paint('white', 1);
    lineage.forEach(style => paint(style.backgroundColor, 1));
    const behind = luminance(), style = lineage.at(-1);
    const own = node.closest('svg') ? style.fillOpacity : 1;
    const opacity = lineage.reduce((product, each) => product * each.opacity, own);
    paint(node.closest('svg') ? style.fill : style.color, opacity);
    const contrast = (Math.max(behind, luminance()) + 0.05) / (Math.min(behind, luminance()) + 0.05);
    if (opacity > 0 && contrast < 4.5) found.push([text, contrast.toFixed(1)]);
  }
  return found;
}"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_all_text_has_a_contrast_of_4_5(page, address, scheme):
    page.emulate_media(color_scheme=scheme)
    page.goto(f"{address}/?source=example:transformer")
    expect(page.get_by_role("heading", name="Use bf16")).to_be_visible()
    settle(page)
    faint = page.evaluate(FAINT_TEXTS)
    for label in ("Timeline", "Op types", "Heatmaps", "Trade-offs", "Fix", "Compare"):
        go_to(page, label)
        faint += page.evaluate(FAINT_TEXTS)
    assert not faint, str(faint)
