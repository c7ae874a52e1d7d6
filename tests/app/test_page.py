"""End-to-end tests of the web page in headless Chromium."""

import hashlib
import json
import re
import runpy
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import requests
import soundfile
from playwright.sync_api import expect
from support.server import (
    MARKUP_FILE_NAME,
    MAX_UPLOAD_BYTES,
    TIMEOUT_SECONDS,
    TOKEN,
    get_queue_length,
    post_file,
    synthesize_comb_speech,
    wait_until,
)
from support.tiny_models import SAMPLING_RATE, synthesize_speech, write_audio

from allm.audio import Audio
from allm.scoring.calibration import Calibration

SCREENSHOT_SCRIPT = Path(__file__).parents[2] / "scripts" / "screenshot.py"
DESKTOP_VIEWPORT = {"width": 1000, "height": 800}
MOBILE_VIEWPORT = {"width": 340, "height": 700}
LOCAL_URL_PATTERN = re.compile(r"(blob:)?http://127\.0\.0\.1:|data:|file:")
MICROPHONE_SECONDS = 10

pytestmark = pytest.mark.skipif(
    not shutil.which("chromium"), reason="chromium is not on the PATH; install it to test the page"
)
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser_tab(server_directory):
    """A tab of a browser whose microphone plays `synthesize_comb_speech`."""
    launch_chromium = runpy.run_path(str(SCREENSHOT_SCRIPT))["launch_chromium"]
    microphone_path = write_audio(server_directory / "microphone.wav", synthesize_comb_speech(MICROPHONE_SECONDS))
    flags = [
        "--use-fake-device-for-media-stream",
        "--use-fake-ui-for-media-stream",
        f"--use-file-for-fake-audio-capture={microphone_path}",
    ]
    with launch_chromium(*flags) as browser:
        yield browser.new_page(viewport=DESKTOP_VIEWPORT)


@pytest.fixture
def page(browser_tab, default_server):
    """The loaded page. Fails the test on a script error, a policy violation or a request to another host."""
    errors = []
    requested_urls = []

    def record_console_message(message):
        if "Failed to load" not in message.text:  # Chromium logs each 4xx response, and some tests expect one.
            errors.append(message.text)

    listeners = {
        "pageerror": lambda error: errors.append(error),
        "console": record_console_message,
        "request": lambda request: requested_urls.append(request.url),
    }
    for event_name, listener in listeners.items():
        browser_tab.on(event_name, listener)
    browser_tab.goto(default_server.url)
    expect(browser_tab.locator("#upload-panel")).to_be_visible()
    yield browser_tab
    for event_name, listener in listeners.items():
        browser_tab.remove_listener(event_name, listener)
    assert not errors
    assert all(LOCAL_URL_PATTERN.match(url) for url in requested_urls)


def select_file(page, path, file_name=None):
    page.set_input_files("#file-input", {"name": file_name or path.name, "mimeType": "", "buffer": path.read_bytes()})


def analyze_file(page, path, file_name=None):
    select_file(page, path, file_name)
    expect(page.locator("#report-button")).to_be_enabled()


def download_file(page, button_selector, output_path):
    with page.expect_download() as download_info:
        page.click(button_selector)
    download_info.value.save_as(output_path)
    return output_path


def get_playback_seconds(page):
    return page.locator("#player").evaluate("player => player.currentTime")


def assert_fake_results_displayed(page, audio_path, model_identities):
    results_text = page.inner_text("#results")
    assert page.inner_text("#file-name") == MARKUP_FILE_NAME
    assert page.locator(".verdict").all_inner_texts() == ["Fake", "Fake"]
    assert page.locator(".rationale").last.inner_text() == "It is <i>brighter</i> than speech."
    for expected_text in (
        "likely fake",
        "demo model",
        "Brightness <b>: 9.5 dB",
        "1.25 towards fake",
        "Minimal feature: 0.25",
        "every 125 Hz",
    ):
        assert expected_text in results_text

    attribution_texts = [" ".join(text.split()) for text in page.locator(".attributions li").all_inner_texts()]
    assert attribution_texts == [
        "The texture 2.00 towards fake",
        "The fine <u>timing</u> 0.50 towards real",
        "The melody no effect",
    ]
    assert page.locator(".range-plot").count() == 1
    range_box = page.locator(".range-plot .reference-range").bounding_box()
    marker_box = page.locator(".range-plot .marker").bounding_box()
    assert marker_box["x"] > range_box["x"] + range_box["width"]

    assert hashlib.sha256(audio_path.read_bytes()).hexdigest() in results_text
    assert all(identity["sha256"] in results_text for identity in model_identities)
    assert page.locator("#results img").evaluate_all("images => images.map(image => image.naturalWidth)") == [400]


def test_page_and_standalone_report_show_each_model_result(page, default_server, server_directory, tmp_path):
    audio_path = server_directory / "fake.wav"
    model_identities = requests.get(f"{default_server.url}/models").json()["models"]
    analyze_file(page, audio_path, MARKUP_FILE_NAME)
    left_box, right_box = (card.bounding_box() for card in page.locator(".model-card").all())
    assert left_box["y"] == right_box["y"]
    assert left_box["x"] + left_box["width"] < right_box["x"]
    assert_fake_results_displayed(page, audio_path, model_identities)

    report_path = download_file(page, "#report-button", tmp_path / "report.html")
    page.goto(report_path.as_uri())
    assert_fake_results_displayed(page, audio_path, model_identities)
    assert page.locator("script, link, button").count() == 0
    assert str(server_directory) not in report_path.read_text()

    report_data = json.loads(page.text_content("pre"))
    expected_score = post_file(f"{default_server.url}/detect", audio_path).json()["score"]
    assert report_data["file"]["name"] == MARKUP_FILE_NAME
    assert report_data["models"][0]["result"]["score"] == expected_score


def test_timeline_seeks_by_click_keyboard_and_segment_button(page, tmp_path):
    waveform = np.tile(synthesize_speech(), 180)
    waveform[120 * SAMPLING_RATE : 123 * SAMPLING_RATE] = synthesize_comb_speech()
    timeline = page.get_by_role("slider", name="Timeline")

    # Chromium cannot play AIFF, but the timeline must still respond.
    analyze_file(page, write_audio(tmp_path / "interview.aiff", waveform, codec="pcm_s8"))
    expect(page.locator("#playback-warning")).to_be_visible()
    timeline.click()
    expect(page.locator("#zoom-view h4")).to_have_text("Close-up of 1:15\N{EN DASH}2:15")

    analyze_file(page, write_audio(tmp_path / "interview.wav", waveform, codec="pcm_u8"))
    timeline.locator(".waveform").click()
    expect(page.locator("#player")).to_have_js_property("paused", False)
    timeline.press("Space")
    assert 89.5 < get_playback_seconds(page) < 95
    assert page.is_hidden("#playback-warning")
    timeline.press("Home")
    timeline.press("ArrowRight")
    assert get_playback_seconds(page) == 3
    page.locator(".chip", has_text="2:00").first.click()
    assert get_playback_seconds(page) >= 120
    expect(page.locator("#zoom-view h4")).to_contain_text("1:45")


def test_click_on_timeline_bar_plays_its_segment(page, server_directory):
    analyze_file(page, server_directory / "fake.wav")
    page.locator("#timeline .score-bars").first.click()  # the middle of the second of three segments
    expect(page.locator("#player")).to_have_js_property("paused", False)
    expect(page.locator("#player")).to_have_js_property("paused", True)
    start, end = page.locator("#player").evaluate("({ played }) => [played.start(0), played.end(0)]")
    assert start == pytest.approx(1, abs=0.1)
    assert 1.9 < end < 2.7


def test_unchecked_model_is_removed_from_page_and_report(page, server_directory, tmp_path):
    analyze_file(page, server_directory / "fake.wav")
    expect(page.locator("#warnings")).to_contain_text("explaining: This is the demo model")
    verdict_box = page.locator(".verdict").last.bounding_box()
    assert 0 < page.locator(".model-card .warning").first.bounding_box()["y"] - verdict_box["y"] < 200

    page.uncheck("[value=explaining]")
    expect(page.locator(".model-card h3")).to_contain_text(["toy"])
    expect(page.locator(".model-card, .score-row, .badge")).to_have_count(3)
    report_text = download_file(page, "#report-button", tmp_path / "report.html").read_text()
    assert "explaining" not in report_text
    assert "demo model" not in report_text

    page.check("[value=explaining]")
    expect(page.locator(".model-card, .score-row, .badge")).to_have_count(6)


def test_failed_retry_keeps_results_and_names_cause(page, server_directory, tmp_path):
    audio_path = Path(shutil.copy(server_directory / "fake.wav", tmp_path))
    page.set_input_files("#file-input", audio_path)
    expect(page.locator("#report-button")).to_be_enabled()

    page.uncheck("[value=toy]")
    page.uncheck("[value=explaining]")
    page.click("#retry-button")
    expect(page.get_by_role("alert")).to_contain_text("Select at least one model.")
    page.check("[value=toy]")
    expect(page.locator(".verdict")).to_have_text("Fake")

    audio_path.unlink()
    page.click("#retry-button")
    expect(page.get_by_role("alert")).to_contain_text("fake.wav can no longer be read")
    expect(page.locator(".verdict")).to_have_text("Fake")
    expect(page.locator("#report-button")).to_be_enabled()


def test_chat_sends_earlier_turns_and_shows_replies_as_text(page, chat_server, server_directory, tmp_path):
    page.goto(chat_server.url)
    expect(page.locator("#upload-panel")).to_be_visible()
    analyze_file(page, server_directory / "fake.wav")
    expect(page.locator(".model-card h3")).to_have_text([re.compile("toy detector"), re.compile("chatting audio LLM")])
    question_input = page.locator(".chat input")

    for question, expected_reply in [
        ("<b>Why?</b>", "Reply to <b>Why?</b> Earlier questions: none."),
        ("Where?", "Reply to Where? Earlier questions: <b>Why?</b>."),
    ]:
        question_input.fill(question)
        question_input.press("Enter")
        expect(page.locator(".reply").last).to_have_text(expected_reply)
        expect(page.get_by_role("button", name="Ask")).to_be_visible()

    question_input.fill("Continue without end.")
    question_input.press("Enter")
    expect(page.locator(".reply").last).to_contain_text("More.")
    page.get_by_role("button", name="Stop", exact=True).click()
    expect(question_input).to_have_value("Continue without end.")
    expect(page.locator(".turn")).to_have_count(2)

    report_path = download_file(page, "#report-button", tmp_path / "report.html")
    analyze_file(page, server_directory / "real.wav")
    expect(page.locator(".turn")).to_have_count(0)

    page.goto(report_path.as_uri())
    assert page.locator(".question").all_inner_texts() == ["<b>Why?</b>", "Where?"]
    assert page.locator("form, input").count() == 0
    assert len(json.loads(page.text_content("pre"))["models"][1]["turns"]) == 2


def test_uncalibrated_result_has_no_probability_and_names_deciding_channel(
    page, chat_server, chatting_detector, tmp_path, monkeypatch
):
    monkeypatch.setattr(chatting_detector, "config", replace(chatting_detector.config, calibration=Calibration()))
    page.goto(chat_server.url)
    page.uncheck("[value=toy]")
    analyze_file(page, write_audio(tmp_path / "call.wav", [synthesize_speech(3, seed=1), synthesize_comb_speech()]))
    expect(page.locator(".channel-result")).to_contain_text("channel 1")
    assert "%" not in page.inner_text("#results") + page.get_attribute(".track", "aria-valuetext")
    assert page.locator(".probability-meter").count() == 0


def test_double_click_on_stop_does_not_restart_microphone(page):
    page.click("#record-button")
    expect(page.locator("#elapsed-time")).to_have_text(re.compile("0:0[1-9]"))
    # Whether the two buttons overlap depends on the fonts, so give them the same position.
    page.locator("#record-button, #stop-button").evaluate_all(
        "buttons => buttons.forEach(button => Object.assign(button.style, { position: 'fixed', top: 0, left: 0 }))"
    )
    page.evaluate("() => { navigator.mediaDevices.getUserMedia = () => console.error('The microphone restarted.'); }")
    page.dblclick("#stop-button", position={"x": 20, "y": 20})
    expect(page.locator("#report-button")).to_be_enabled()
    assert page.is_hidden("#recording-panel")
    assert page.is_visible("#save-recording-button")


def test_dropped_file_shows_per_channel_results_in_mobile_viewport(page, server_directory):
    page.set_viewport_size(MOBILE_VIEWPORT)
    page.uncheck("[value=toy]")
    page.check("#per-channel-checkbox")
    data_transfer = page.evaluate_handle(
        """(content) => {
            const bytes = Uint8Array.from(content, (character) => character.charCodeAt(0));
            const dataTransfer = new DataTransfer();
            dataTransfer.items.add(new File([bytes], "x".repeat(90)));
            return dataTransfer;
        }""",
        (server_directory / "call.wav").read_bytes().decode("latin-1"),
    )
    page.dispatch_event("body", "drop", {"dataTransfer": data_transfer})
    expect(page.locator(".verdict")).to_have_text(["Real", "Fake"])
    expect(page.locator("#live-region")).to_contain_text("explaining: fake")
    overflow_pixels = page.evaluate("document.documentElement.scrollWidth - innerWidth")
    page.set_viewport_size(DESKTOP_VIEWPORT)
    assert overflow_pixels <= 0


def test_invalid_file_shows_error_and_hides_previous_results(page, server_directory, tmp_path):
    analyze_file(page, server_directory / "real.wav")
    select_file(page, server_directory / "notes.wav", MARKUP_FILE_NAME)
    expect(page.get_by_role("alert")).to_contain_text(f"{MARKUP_FILE_NAME} cannot be analyzed. Not audio")
    assert page.is_hidden("#results")

    oversized_path = tmp_path / "large.wav"
    oversized_path.write_bytes(bytes(MAX_UPLOAD_BYTES + 500_000))
    select_file(page, oversized_path)
    expect(page.get_by_role("alert")).to_contain_text("it is 3.5 MB, and the limit is 3 MB")

    analyze_file(page, write_audio(tmp_path / "silence.wav", np.zeros(SAMPLING_RATE)), "a\u202evaw.wav")
    assert page.locator(".verdict").first.inner_text() == "Undetermined"
    assert page.is_hidden("#error-message")
    assert page.inner_text("#file-name") == "a\\u202evaw.wav"


def test_microphone_recording_is_unprocessed_and_lossless(page, tmp_path):
    page.evaluate("""() => {
        const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
        navigator.mediaDevices.getUserMedia = async (constraints) => {
            window.microphoneStream = await getUserMedia(constraints);
            return window.microphoneStream;
        };
    }""")
    page.click("#record-button")
    expect(page.locator("#elapsed-time")).to_have_text(re.compile("0:0[2-9]"))
    track_settings = page.evaluate("microphoneStream.getTracks()[0].getSettings()")
    for setting_name in ("echoCancellation", "noiseSuppression", "autoGainControl"):
        assert not track_settings[setting_name]
    page.click("#stop-button")
    assert not page.evaluate("microphoneStream.active")

    expect(page.locator("#report-button")).to_be_enabled()
    recording_path = download_file(page, "#save-recording-button", tmp_path / "recording.wav")
    assert soundfile.info(recording_path).subtype == "FLOAT"
    assert hashlib.sha256(recording_path.read_bytes()).hexdigest() in page.inner_text("#provenance")

    # The level and the high-frequency energy (first difference) must match the microphone input.
    expected_waveform = synthesize_comb_speech(MICROPHONE_SECONDS)
    waveform = Audio(recording_path).read(SAMPLING_RATE)
    active_samples = waveform[np.abs(waveform) > 1e-4]
    assert active_samples.std() == pytest.approx(expected_waveform.std(), rel=0.15)
    assert np.diff(active_samples).std() == pytest.approx(np.diff(expected_waveform).std(), rel=0.2)


def test_page_prompts_for_token_and_cancels_request(page, authenticated_server, server_directory, pause_file):
    page.goto(authenticated_server.url)
    for token, expected_selector in [("wrong", "#error-message"), (TOKEN, "#upload-panel")]:
        page.fill("#token-input", token)
        page.press("#token-input", "Enter")
        expect(page.locator(expected_selector)).to_be_visible()

    select_file(page, server_directory / "real.wav")
    expect(page.locator("#progress-label")).to_contain_text("Analyzing with blocking")
    page.click("#cancel-button")
    expect(page.locator("#cancel-notice")).to_have_text("Canceled. real.wav was not analyzed.")
    wait_until(lambda: get_queue_length(authenticated_server) == 0)

    pause_file.unlink()
    page.click("#retry-button")
    expect(page.locator(".verdict")).to_have_text("Real")
    assert page.is_hidden("#cancel-notice")
    assert TOKEN not in page.url


def test_canceled_run_with_partial_results_is_marked_incomplete(
    page, chat_server, chatting_detector, server_directory, monkeypatch
):
    resume_event = threading.Event()
    monkeypatch.setattr(chatting_detector, "explain", lambda *arguments: resume_event.wait(TIMEOUT_SECONDS) and {})
    page.goto(chat_server.url)
    expect(page.locator("#upload-panel")).to_be_visible()
    select_file(page, server_directory / "real.wav")
    expect(page.locator(".verdict")).to_have_text("Real")
    page.click("#cancel-button")
    resume_event.set()
    expect(page.locator("#cancel-notice")).to_have_text("Canceled. The results below are incomplete.")
    expect(page.locator(".badge")).to_have_text(["toy: real", "chatting: not analyzed"])
    expect(page.locator("#report-button")).to_be_disabled()
