import tarfile

import numpy as np
from support.media_files import encode_media
from support.tiny_models import synthesize_speech

from allm.audio.discovery import iter_audio_files


def test_iter_audio_files_sorts_media_and_skips_hidden_files_and_symlink_cycles(tmp_path):
    for relative_path in ("b.WAV", "a/z.mp4", ".DS_Store", "._b.wav", "notes.txt", ".cache/c.wav"):
        path = tmp_path / relative_path
        path.parent.mkdir(exist_ok=True)
        path.touch()
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    assert list(iter_audio_files(tmp_path)) == [tmp_path / "a/z.mp4", tmp_path / "b.WAV"]


def test_iter_audio_files_recognizes_audio_by_content(tmp_path):
    encodings = {
        "call.ts": ("mpegts", "aac"),
        "memo.qta": ("mov", "aac"),
        "message": ("ogg", "libopus"),
        "note.txt": ("wav", "pcm_s16le"),
        "take.001": ("mp3", "libmp3lame"),
        "voice.bin": ("adts", "aac"),
    }
    for name, (format_name, codec) in encodings.items():
        (tmp_path / name).write_bytes(encode_media(format_name, codec, [synthesize_speech()]))
    (tmp_path / "silent film.dat").write_bytes(encode_media("mp4", None, [], video_seconds=1))
    (tmp_path / "script.ts").write_text("const count = 1;\n" * 999)
    (tmp_path / "list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\ncall.ts\n")
    np.save(tmp_path / "features.npy", synthesize_speech(9))
    with tarfile.open(tmp_path / "archive.tar", "w") as archive:
        archive.add(tmp_path / "take.001", "take.mp3")
    assert [path.name for path in iter_audio_files(tmp_path)] == list(encodings)
