"""Build the demo set in allm/data/demo from Debian's speech recordings, Piper voices and two vocoders.

On Debian 12, from the repository root:

    python -m venv build/demo-venv
    build/demo-venv/bin/pip install -r scripts/requirements.txt
    (cd build && apt-get download asterisk-core-sounds-{en,es,fr,it,ru}{,-g722} pocketsphinx-testdata)
    for deb in build/*.deb; do dpkg -x "$deb" build/debian; done
    OMP_NUM_THREADS=1 build/demo-venv/bin/python scripts/make_demo_set.py build/debian

Clips are paired: fake-NNN is a vocoder's resynthesis of real-NNN, or a Piper voice reading its transcript. Both have
the same text, language, length and channel. The script ends by printing how well shortcut features predict the label.
"""

import argparse
import csv
import gzip
import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import librosa
import numpy as np
import onnxruntime
import pyworld
import soxr
from demo_channel import (
    SAMPLING_RATE,
    Waveform,
    apply_channel,
    apply_g722_codec,
    read_audio,
    report_shortcuts,
    trim_silence,
    write_opus,
)
from huggingface_hub import hf_hub_download
from piper import PiperConfig, PiperVoice

PAIR_COUNTS = {"test": 50, "validation": 40, "train": 160}
MIN_SECONDS = 2.0
MAX_SECONDS = 3.96  # Opus decoders may pad the last 20 ms frame, and a decoded clip must not exceed 4 s.
MAX_SOURCE_SAMPLES = int((MAX_SECONDS + 0.5) * SAMPLING_RATE)
MAX_TTS_WORDS = 22
ASTERISK_SPEAKERS = {
    "en": ("en_US_f_Allison", "allison"),
    "es": ("es_MX_f_Allison", "allison"),
    "fr": ("fr_CA_f_June", "june"),
    "it": ("it_IT_m_Carlo", "carlo"),
    "ru": ("ru_RU_f_IvrvoiceRU", "ivrvoice"),
}
PIPER_VOICES = {
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium",
    "john": "en/en_US/john/medium/en_US-john-medium",
    "cori": "en/en_GB/cori/high/en_GB-cori-high",
}
# Every pair count is a multiple of these ten entries, so all splits have the same proportions.
METHODS = ("ljspeech", "griffin-lim", "world", "john", "griffin-lim", "world", "cori", "griffin-lim", "world", "world")
# English is rare here because Piper uses most of the English prompts that are long enough.
VOCODER_LANGUAGES = ("es", "fr", "it", "ru") * 3 + ("en",)
# Transcripts put non-speech sounds in brackets. The prompt names match tones that only some languages annotate.
NON_SPEECH_PATTERN = re.compile(r"[\[(<]|beep|2tone|monkeys|silence/|vm-intro|confbridge-(join|leave):")


@dataclass(frozen=True)
class Recording:
    """One file of real speech. Translations of a prompt have the same `name`."""

    name: str
    path: Path
    text: str
    speaker: str
    language: str
    source: str

    def get_leakage_keys(self) -> set[str]:
        """Return the keys that must not occur in another split.

        They are the prompt's name, each of its sentences, and its first four words, which its variants share.
        """
        text = self.text.lower()
        word_lists = [re.findall(r"\w+", sentence) for sentence in re.split(r"[.!?]", text)]
        word_lists.append(re.findall(r"\w+", text)[:4])
        return {self.name} | {" ".join(words) for words in word_lists if words}


@dataclass(frozen=True)
class Clip:
    """Trimmed speech that has passed through G.722 once, with its metadata."""

    waveform: Waveform
    speaker: str
    generator: str
    source: str
    language: str

    def get_metadata(self) -> dict[str, str]:
        """Return the clip's columns of metadata.csv."""
        return {"speaker": self.speaker, "generator": self.generator, "source": self.source, "language": self.language}


def iter_asterisk_recordings(package_root: Path, language: str) -> Iterator[Recording]:
    """Yield the Asterisk prompts in `language` that contain only speech."""
    directory_name, speaker = ASTERISK_SPEAKERS[language]
    package = f"asterisk-core-sounds-{language}"
    transcript_path = package_root / f"usr/share/doc/{package}/core-sounds-{language}.txt.gz"
    transcripts = gzip.decompress(transcript_path.read_bytes()).decode("utf-8-sig")
    for line in transcripts.splitlines():
        name, _, text = line.partition(": ")
        path = package_root / "usr/share/asterisk/sounds" / directory_name / f"{name}.g722"
        if text and not NON_SPEECH_PATTERN.search(line) and path.is_file():
            yield Recording(name, path, text.strip(), speaker, language, f"{package}-g722:{name}.g722")


def iter_librivox_recordings(package_root: Path) -> Iterator[Recording]:
    """Yield the LibriVox recordings of the pocketsphinx test data."""
    directory = package_root / "usr/share/pocketsphinx/test/data/librivox"
    transcripts = (directory / "transcription").read_text()
    for text, name in re.findall(r"<s> (.+) </s> \((.+)\)", transcripts):
        source = f"pocketsphinx-testdata:librivox/{name}.wav"
        yield Recording(name, directory / f"{name}.wav", f"{text}.", "librivox", "en", source)


def load_shuffled_recordings(package_root: Path, rng: np.random.Generator) -> dict[str, list[Recording]]:
    """Return the recordings of each language in random order."""
    recordings_by_language = {}
    for language in ASTERISK_SPEAKERS:
        recordings = list(iter_asterisk_recordings(package_root, language))
        if language == "en":
            recordings.extend(iter_librivox_recordings(package_root))
        recordings_by_language[language] = [recordings[index] for index in rng.permutation(len(recordings))]
    return recordings_by_language


def apply_world_vocoder(waveform: Waveform) -> Waveform:
    """Resynthesize `waveform` from its pitch, spectral envelope and aperiodicity."""
    f0, spectral_envelope, aperiodicity = pyworld.wav2world(waveform, SAMPLING_RATE)
    return pyworld.synthesize(f0, spectral_envelope, aperiodicity, SAMPLING_RATE)[: len(waveform)]


def apply_griffin_lim_vocoder(waveform: Waveform, rng: np.random.Generator) -> Waveform:
    """Resynthesize `waveform` from an 80-band mel spectrogram with a 16 ms hop."""
    mel_filters = librosa.filters.mel(sr=SAMPLING_RATE, n_fft=1024, n_mels=80)
    mel_spectrogram = mel_filters @ np.abs(librosa.stft(waveform, n_fft=1024, hop_length=256))  # (bands, time)
    magnitude = np.maximum(np.linalg.pinv(mel_filters) @ mel_spectrogram, 0)
    return librosa.griffinlim(magnitude, n_iter=32, hop_length=256, length=len(waveform), random_state=rng)


@cache
def load_voice(voice_name: str) -> PiperVoice:
    """Download and load one of `PIPER_VOICES`."""
    model_path = hf_hub_download("rhasspy/piper-voices", f"{PIPER_VOICES[voice_name]}.onnx")
    config_path = hf_hub_download("rhasspy/piper-voices", f"{PIPER_VOICES[voice_name]}.onnx.json")
    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = 1  # makes the output independent of the number of cores
    session = onnxruntime.InferenceSession(model_path, session_options, providers=["CPUExecutionProvider"])
    config = json.loads(Path(config_path).read_text(encoding="utf-8"))
    return PiperVoice(session, PiperConfig.from_dict(config))


def synthesize_speech(voice_name: str, text: str) -> Waveform:
    """Synthesize sentences of `text` until the output is long enough for a clip."""
    truncated_text = " ".join(text.split()[:MAX_TTS_WORDS])
    pause = np.zeros(SAMPLING_RATE // 10)
    waveform = np.zeros(0)
    for sentence in load_voice(voice_name).synthesize(truncated_text):
        speech = soxr.resample(sentence.audio_float_array.astype(np.float64), sentence.sample_rate, SAMPLING_RATE)
        waveform = np.concatenate([waveform, speech, pause])
        if len(waveform) > MAX_SOURCE_SAMPLES:
            break
    return waveform


def load_real_clip(recording: Recording) -> Clip:
    """Decode and trim `recording`, applying G.722 unless the file is already in that format."""
    waveform = read_audio(recording.path)
    if recording.path.suffix != ".g722":
        waveform = apply_g722_codec(waveform)
    waveform = trim_silence(waveform)[:MAX_SOURCE_SAMPLES]
    return Clip(waveform, recording.speaker, "recording", recording.source, recording.language)


def generate_fake_clip(real_clip: Clip, text: str, method: str, rng: np.random.Generator) -> Clip:
    """Synthesize `text` if `method` is a Piper voice, or else resynthesize `real_clip` with that vocoder."""
    if method in PIPER_VOICES:
        source = f"piper-voices:{Path(PIPER_VOICES[method]).name}"
        waveform = apply_g722_codec(synthesize_speech(method, text))
        return Clip(trim_silence(waveform), method, "piper", source, real_clip.language)
    # The vocoder's input has already passed through G.722 once, and its output inherits that codec noise.
    if method == "world":
        waveform = apply_world_vocoder(real_clip.waveform)
    else:
        waveform = apply_griffin_lim_vocoder(real_clip.waveform, rng)
    return Clip(trim_silence(waveform), real_clip.speaker, method, real_clip.source, real_clip.language)


def generate_clip_pair(
    recordings: list[Recording], method: str, split: str, split_by_key: dict[str, str], rng: np.random.Generator
) -> tuple[Clip, Clip]:
    """Return a real and a fake clip from the first usable recording.

    Removes each recording that it decodes from `recordings`, and assigns the leakage keys of the selected one to
    `split` in `split_by_key`.
    """
    min_sample_count = MIN_SECONDS * SAMPLING_RATE
    for recording in list(recordings):
        leakage_keys = recording.get_leakage_keys()
        if any(split_by_key.get(key, split) != split for key in leakage_keys):
            continue
        recordings.remove(recording)
        real_clip = load_real_clip(recording)
        if len(real_clip.waveform) < min_sample_count:
            continue
        fake_clip = generate_fake_clip(real_clip, recording.text, method, rng)
        if len(fake_clip.waveform) >= min_sample_count:
            split_by_key.update(dict.fromkeys(leakage_keys, split))
            return real_clip, fake_clip
    raise SystemExit(f"No recording is left for {method} in the {split} split. Lower PAIR_COUNTS or change --seed.")


def build_demo_set(package_root: Path, output_directory: Path, seed: int) -> list[dict[str, str]]:
    """Write the clips to `output_directory`, and return the rows of metadata.csv."""
    rng = np.random.default_rng(seed)
    onnxruntime.set_seed(seed)
    recordings_by_language = load_shuffled_recordings(package_root, rng)
    vocoder_languages = itertools.cycle(VOCODER_LANGUAGES)
    split_by_key: dict[str, str] = {}
    rows = []
    for split, pair_count in PAIR_COUNTS.items():
        (output_directory / split).mkdir(parents=True, exist_ok=True)
        for pair_number, method in zip(range(1, pair_count + 1), itertools.cycle(METHODS)):
            language = "en" if method in PIPER_VOICES else next(vocoder_languages)
            clips = generate_clip_pair(recordings_by_language[language], method, split, split_by_key, rng)
            max_seconds = rng.uniform(2.5, MAX_SECONDS)
            waveforms = apply_channel([clip.waveform for clip in clips], max_seconds, rng)
            for label, clip, waveform in zip(("real", "fake"), clips, waveforms, strict=True):
                relative_path = f"{split}/{label}-{pair_number:03d}.opus"
                write_opus(output_directory / relative_path, waveform)
                rows.append({"path": relative_path, "label": label, "split": split, **clip.get_metadata()})
        print(f"{split}: {2 * pair_count} clips", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("package_root", type=Path, help="directory into which the Debian packages were extracted")
    parser.add_argument(
        "--out",
        dest="output_directory",
        type=Path,
        default=Path(__file__).resolve().parents[1] / "allm/data/demo",
        help="output directory (default: allm/data/demo)",
    )
    parser.add_argument("--seed", type=int, default=0, help="random seed (default: %(default)s)")
    args = parser.parse_args()
    if not (args.package_root / "usr/share/asterisk/sounds").is_dir():
        parser.error(f"{args.package_root} has no usr/share/asterisk/sounds. Extract the packages as --help shows.")

    rows = build_demo_set(args.package_root, args.output_directory, args.seed)
    with (args.output_directory / "metadata.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    report_shortcuts(args.output_directory, rows)


if __name__ == "__main__":
    main()
