"""inspect --html, in headless Chromium."""

import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright
from safetensors.torch import save_file

from tests.support import corpus
from tests.support.processes import python

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]
QUIET = [
    *(
        f"--disable-{what}"
        for what in ("gpu", "quic", "background-networking", "component-update", "sync")
    ),
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
RED_PIXELS = """(canvas) => {
  const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  const red = data.filter((_, at) => at % 4 == 0 && data[at] > 200 && data[at + 1] < 60);
  return red.length / data.length * 4;
}"""


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    assert program, "These tests need Chromium on PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def opened(browser, cli, tmp_path):
    page, troubles = browser.new_page(viewport={"width": 1280, "height": 800}), []
    page.on("pageerror", troubles.append)
    page.on("console", troubles.append)
    page.on(
        "request", lambda request: request.url.endswith("/page.html") or troubles.append(request)
    )

    def show(source, status=0):
        cli("inspect", source, "--html", tmp_path / "page.html", status=status)
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield show
    page.close()
    assert not troubles


def test_searching_and_choosing(opened):
    page = opened(corpus.checkpoint("dcp-fsdp2-adam-uneven"))
    page.fill("#search", "layers.1 down_proj exp_avg_sq")
    page.click("#list button")
    expect(page.locator("#name")).to_have_text("model.layers.1.mlp.down_proj.weight.exp_avg_sq")
    expect(page.locator("#shards tr td:nth-child(3)")).to_have_text(
        [f"__{n}_0.distcp" for n in range(3)]
    )
    assert page.locator("#map").evaluate(RED_PIXELS) == 0
    page.click("#map", position={"x": 200, "y": 50})
    expect(page.locator("#search")).to_have_value("model.layers.0.")


def test_a_lost_file_is_red(opened, tmp_path):
    folder = corpus.copy_of("dcp-fsdp2-adam-uneven", tmp_path)
    (folder / "__1_0.distcp").unlink()
    page = opened(folder, status=1)
    expect(page.locator("#problems")).to_contain_text("__1_0.distcp")
    for canvas in ("#map", "#picture"):
        assert 0.15 < page.locator(canvas).evaluate(RED_PIXELS) < 0.4


def test_names_stay_text(opened, tmp_path):
    names = ["</script><b>bold</b>", "<img src=x onerror=console.log(1)>", "/*data*/ <!-- &amp;"]
    save_file({name: torch.zeros(2) for name in names}, tmp_path / "<b>.safetensors")
    page = opened(tmp_path / "<b>.safetensors")
    assert sorted(page.locator("#list button").all_inner_texts()) == sorted(names)
    assert page.locator("b, img").count() == 0


@pytest.mark.long
def test_the_page_stays_small_with_100_000_chunks(opened, tmp_path):
    python("-m", "bench.make.make_huge_index", tmp_path / "huge", "--layers", 9)
    page = opened(tmp_path / "huge")
    assert page.evaluate("tensors.reduce((sum, tensor) => sum + tensor.shards.length, 0)") > 100_000
    assert page.locator("*").count() < 2000
    assert (tmp_path / "page.html").stat().st_size < 2_000_000
    page.fill("#search", "layers.8.mlp.experts.255.up_proj")
    expect(page.locator("#shards tr")).to_have_count(22)
