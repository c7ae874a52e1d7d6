"""Start a server, analyze one file on its web page, and save a screenshot for the README.

    python scripts/screenshot.py build/demo/model allm/data/demo/test/fake-001.opus

Requires the `dev` extra, and `chromium` on the PATH. Use the demo model and demo audio, which may be published.
"""

import argparse
import io
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import Browser, sync_playwright

from allm.errors import AllmError
from allm.eval.bench.serve import start_server
from allm.utils.entrypoint import enter_cli_context

VIEWPORT_WIDTH = 1100
DEVICE_SCALE_FACTOR = 1.5
PALETTE_SIZE = 128  # keeps the PNG file under 200 kB
ANALYSIS_TIMEOUT_MS = 600_000


@contextmanager
def launch_chromium(*flags: str) -> Iterator[Browser]:
    """Launch the system's Chromium in headless mode. Playwright's default flags disable its background networking."""
    executable_path = shutil.which("chromium")
    if not executable_path:
        raise AllmError("chromium is not on the PATH. On Debian, run `apt-get install chromium`.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=executable_path, args=["--disable-gpu", "--disable-quic", *flags]
        )


def capture_screenshot(browser: Browser, url: str, audio_path: Path, questions: list[str]) -> Image.Image:
    """Upload `audio_path` on the page at `url`, ask the first audio LLM `questions`, and return a screenshot."""
    page = browser.new_page(viewport={"width": VIEWPORT_WIDTH, "height": 600}, device_scale_factor=DEVICE_SCALE_FACTOR)
    page.goto(url)
    page.wait_for_selector("#upload-panel")
    page.set_input_files("#file-input", audio_path)
    page.wait_for_selector("#report-button:enabled, #error-message:visible", timeout=ANALYSIS_TIMEOUT_MS)
    if page.is_visible("#error-message"):
        raise AllmError(page.inner_text("#error-message"))
    chat = page.locator(".chat").first
    for question in questions:
        chat.locator("input").fill(question)
        chat.locator("input").press("Enter")
        chat.get_by_role("button", name="Ask").wait_for(timeout=ANALYSIS_TIMEOUT_MS)
        if chat.locator(".error-message").count():
            raise AllmError(chat.locator(".error-message").inner_text())
    png_bytes = page.screenshot(full_page=True)
    return Image.open(io.BytesIO(png_bytes)).convert("RGB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", metavar="MODEL", nargs="+", help="the models to serve")
    parser.add_argument("audio_path", metavar="FILE", type=Path, help="the audio file to analyze")
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "docs" / "page.png", help="the PNG file to write"
    )
    parser.add_argument("--question", action="append", default=[], help="a question for the chat box; may be repeated")
    args = parser.parse_args()
    with launch_chromium("--disable-lcd-text") as browser, start_server(*args.models) as server:
        screenshot = capture_screenshot(browser, server.url, args.audio_path, args.question)
    quantized_screenshot = screenshot.quantize(PALETTE_SIZE, Image.Quantize.MAXCOVERAGE, dither=Image.Dither.NONE)
    quantized_screenshot.save(args.output, optimize=True)
    print(f"Wrote {args.output} ({args.output.stat().st_size / 1000:.0f} kB).")


if __name__ == "__main__":
    with enter_cli_context():
        main()
