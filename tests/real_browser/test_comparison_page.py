import pytest

from kvhome_loadtest.report.comparison_page import comparison_page
from tests.loadtest.test_comparison import compared, entrant

NAMES = ["<img src=x onerror=alert(1)>", "a" * 60, '"&amp;', "ルーター", "blocks:w=512", "kvhome"]


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("count", [2, 6])
async def test_on_a_phone_names_stay_text_and_each_has_a_colour_of_its_own(page, scheme, count):
    names = NAMES[:count]
    entrants = {name: entrant(seconds) for seconds, name in enumerate(names, 1)}
    await page.emulate_media(color_scheme=scheme)
    await page.set_viewport_size({"width": 360, "height": 740})
    await page.set_content(comparison_page(compared(**entrants)))

    assert await page.locator("summary").all_inner_texts() == names
    assert await page.locator("img").count() == 0
    assert await page.evaluate("document.documentElement.scrollWidth") == 360

    colours = "each => each.map(element => getComputedStyle(element).color)"
    chart = page.locator("figure", has_text="First token p50")
    bars = await chart.locator("i").evaluate_all(colours)
    assert len(set(bars)) == count
    assert bars == await page.locator("figure").first.locator("span").evaluate_all(colours)
    widths = await chart.locator("i").evaluate_all("each => each.map(bar => bar.offsetWidth)")
    assert widths[0] == pytest.approx(widths[-1] / count, abs=1)
    assert await chart.locator("strong").first.inner_text() == names[0]
