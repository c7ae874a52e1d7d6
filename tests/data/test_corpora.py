"""Each corpus in its download layout. The audio files are empty, because listing a corpus opens none of them."""

import shutil

import pytest

from allm import AllmError
from allm.data.loading import load_dataset
from allm.data.options import DataOptions
from allm.data.rows import iter_trials

DF_KEYS = (
    "S1 DF_E_1 nocodec asvspoof A14 spoof notrim eval traditional_vocoder - - - -\n"
    "S2 DF_E_2 low_mp3 vcc2018 - bonafide notrim eval bonafide - - - -\n"
    "S2 DF_E_3 low_mp3 vcc2018 bonafide bonafide notrim progress bonafide - - - -\n"
)


def create_files(root, empty_files=(), text_files=None):
    for name, text in {**dict.fromkeys(empty_files, ""), **(text_files or {})}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(text.encode())
    return root


def load_rows(root, *columns, **options):
    """Return the label and `columns` of every row, by split, and assert that each row's file exists."""
    rows_by_split = {}
    for split, rows in load_dataset(DataOptions([str(root)], **options)).items():
        assert all(trial.audio.source.is_file() for trial in iter_trials(rows))
        rows_by_split[split] = list(zip(*(rows[name][:] for name in ("label", *columns)), strict=True))
    return rows_by_split


def test_asvspoof2019_lists_only_protocol_rows(tmp_path):
    protocol_prefix = "LA/ASVspoof2019_LA_cm_protocols/ASVspoof2019.LA.cm"
    protocols = {
        f"{protocol_prefix}.train.trn.txt": "LA_1 LA_T_1 - - bonafide\nLA_2 LA_T_2 - A01 spoof\n",
        f"{protocol_prefix}.eval.trl.txt": "LA_3 LA_E_1 - A07 spoof\n",
    }
    audio_files = [f"LA/ASVspoof2019_LA_train/flac/{name}.flac" for name in ("LA_T_1", "LA_T_2")]
    audio_files += [f"LA/ASVspoof2019_LA_eval/flac/{name}.flac" for name in ("LA_E_1", "LA_E_unlisted")]
    create_files(tmp_path, audio_files, protocols)
    assert load_rows(tmp_path, "speaker", "generator") == {
        "train": [("real", "LA_1", None), ("fake", "LA_2", "A01")],
        "test": [("fake", "LA_3", "A07")],
    }


def test_asvspoof2021_filters_phase_and_finds_audio_parts(tmp_path):
    audio_files = [f"ASVspoof2021_DF_eval_part0{part}/ASVspoof2021_DF_eval/flac/DF_E_{part}.flac" for part in (1, 2, 3)]
    root = create_files(tmp_path / "audio", audio_files)
    with pytest.raises(AllmError, match=r"DF-keys-full\.tar\.gz"):
        load_rows(root)
    keys = [str(create_files(tmp_path / "other/download", text_files={"keys/DF/CM/trial_metadata.txt": DF_KEYS}))]
    assert load_rows(root, "generator", "codec", "source", keys=keys) == {
        "test": [("fake", "A14", "nocodec", "asvspoof"), ("real", None, "low_mp3", "vcc2018")]
    }
    assert len(load_rows(root, keys=keys, phase="progress")["test"]) == 1
    assert len(load_rows(root, keys=keys, phase="all")["test"]) == 3


def test_asvspoof2021_rejects_directory_with_both_tracks(tmp_path):
    keys = {
        "keys/DF/CM/trial_metadata.txt": DF_KEYS,
        "keys/LA/CM/trial_metadata.txt": "S LA_E_1 none - A07 spoof notrim eval",
    }
    create_files(tmp_path, ["ASVspoof2021_LA_eval/flac/LA_E_1.flac", "ASVspoof2021_DF_eval/flac/DF_E_1.flac"], keys)
    assert load_rows(tmp_path / "ASVspoof2021_LA_eval", "codec") == {"test": [("fake", "none")]}
    with pytest.raises(AllmError, match="its own --data"):
        load_rows(tmp_path)


def test_asvspoof5_reads_track_1_protocols(tmp_path):
    protocols = {
        "ASVspoof5_protocols/ASVspoof5.train.tsv": "T_1 T_01 F - - - AC3 A05 spoof -\n",
        "ASVspoof5_protocols/ASVspoof5.eval.track_1.tsv": "E_1 E_01 M C05 2 E_09 - bonafide bonafide -\n",
        "ASVspoof5_protocols/ASVspoof5.eval.track_2.trial.tsv": "not read",
    }
    create_files(tmp_path, ["flac_T/T_01.flac", "flac_E_eval/E_01.flac", "flac_E_eval/E_enrollment.flac"], protocols)
    assert load_rows(tmp_path, "generator", "codec") == {
        "train": [("fake", "A05", "none")],
        "test": [("real", None, "C05")],
    }


def test_partialspoof_loads_from_root_or_database_directory(tmp_path):
    protocol = "database/protocols/PartialSpoof_LA_cm_protocols/PartialSpoof.LA.cm.dev.trl.txt"
    create_files(tmp_path, ["database/dev/con_wav/CON_D_1.wav"], {protocol: "LA_1 CON_D_1 - CON spoof\n"})
    for root in (tmp_path, tmp_path / "database"):
        assert load_rows(root, "speaker") == {"validation": [("fake", "LA_1")]}


def test_in_the_wild_loads_from_release_or_parent_directory(tmp_path):
    create_files(tmp_path / "release_in_the_wild", ["0.wav"], {"meta.csv": "file,speaker,label\n0.wav,A B,bona-fide\n"})
    for root in (tmp_path, tmp_path / "release_in_the_wild"):
        assert load_rows(root, "speaker", "language") == {"all": [("real", "A B", "en")]}


def test_mlaad_deduplicates_m_ailabs_originals(tmp_path, caplog):
    header = (
        "path|original_file|language|is_original_language|duration|training_data|model_name|architecture|transcript"
    )
    us_path, uk_path, de_path = (
        f"{locale}/by_book/female/ann/book/wavs/1.wav" for locale in ("en_US", "en_UK", "de_DE")
    )
    metadata_files = {
        "fake/en/a/meta.csv": f'{header}\n./fake/en/a/1.wav|{us_path}|en|True|1|d|tts/a|x|"Stray | quote\nnew line\n',
        "fake/en/b/meta.csv": f"{header}|reference_speaker\n./fake/en/b/1.wav|{us_path}|en|True|1|d|b|x|t|r\n"
        f"./fake/en/b/2.wav|{uk_path}|en|True|1|d|b|x|t|r",
        "fake/de/a/meta.csv": f"{header}\n./fake/de/a/1.wav|{de_path}|de|True|1|d|tts/a|x|t\n",
    }
    audio_files = [f"fake/{name}.wav" for name in ("en/a/1", "en/b/1", "en/b/2", "de/a/1")]
    root = create_files(tmp_path / "MLAAD", audio_files, metadata_files)
    assert load_rows(root) == {"all": [("fake",)] * 4}
    assert "--real_data" in caplog.text

    real_directory = create_files(tmp_path / "other/download", [us_path, uk_path, de_path])
    rows = load_rows(root, "generator", "speaker", real_data=[str(real_directory)], filter=["language=en"])
    expected_fake_rows = [("fake", "tts/a", None), ("fake", "b", None), ("fake", "b", None)]
    assert rows == {"all": expected_fake_rows + [("real", None, "ann")] * 2}

    real_directory.rename(tmp_path / "M-AILABS")
    assert len(load_rows(root)["all"]) == len(load_rows(tmp_path)["all"]) == 7


def test_mlaad_tiny_includes_its_real_class(tmp_path, caplog):
    metadata = "path|original_file\n./fake/en/a/1.wav|en_US/by_book/female/ann/book/wavs/1.wav\n"
    audio_files = ["fake/en/a/1.wav", "original/de/3.wav", "original/en/1.wav", "original/en/._1.wav"]
    root = create_files(tmp_path / "MLAAD-tiny", audio_files, {"fake/en/a/meta.csv": metadata})
    expected = [("fake", "en", None), ("real", "de", None), ("real", "en", "ann")]
    assert load_rows(root, "language", "speaker") == {"all": expected}
    assert "--real_data" not in caplog.text


def test_fake_or_real_loads_one_variant_and_rejects_several(tmp_path):
    name = "file1.wav_16k.wav_norm.wav"
    audio_files = [f"training/real/{name}", f"training/fake/{name}", "testing/fake/b.mp3"]
    create_files(tmp_path / "for-2sec/for-2seconds", audio_files)
    assert load_rows(tmp_path, "id") == {
        "test": [("fake", "testing/fake/b.mp3")],
        "train": [("fake", f"training/fake/{name}"), ("real", f"training/real/{name}")],
    }
    create_files(tmp_path / "for-norm", ["testing/real/a.wav"])
    with pytest.raises(AllmError, match="several variants"):
        load_rows(tmp_path)


def test_wavefake_skips_nested_duplicates_and_sets_source_utterance(tmp_path, caplog):
    tts_directory = "common_voices_prompts_from_conformer_fastspeech2_pwg_ljspeech"
    fake_files = [
        "ljspeech_melgan/LJ001-0001_gen.wav",
        "jsut_parallel_wavegan/BASIC5000_0001_gen.wav",
        f"{tts_directory}/gen_0.wav",
        f"{tts_directory}/generated/gen_0.wav",
    ]
    create_files(tmp_path / "generated_audio", fake_files)
    create_files(tmp_path, ["LJSpeech-1.1/wavs/LJ001-0001.wav"])
    expected_rows = [
        ("fake", None, "en"),
        ("fake", "BASIC5000_0001", "ja"),
        ("fake", "LJ001-0001", "en"),
        ("real", "LJ001-0001", "en"),
    ]
    for root in (tmp_path, tmp_path / "generated_audio"):
        assert load_rows(root, "source", "language") == {"all": expected_rows}
    assert "jsut_ver1.1" in caplog.text


def test_fakeavceleb_labels_by_audio_track_and_deduplicates_rows(tmp_path):
    lines = ["source,target1,target2,method,category,type,race,gender,path,"]
    video_files = []
    for video_type in ("FakeVideo-RealAudio", "FakeVideo-FakeAudio", "FakeVideo-FakeAudio"):
        directory = f"{video_type}/Asian (East)/men/id1"
        lines.append(f"id1,id2,-,wav2lip,C,{video_type},Asian (East),men,1.mp4,FakeAVCeleb/{directory}")
        video_files.append(f"{directory}/1.mp4")
    create_files(tmp_path / "FakeAVCeleb_v1.2", video_files, {"meta_data.csv": "\r\n".join(lines)})
    assert load_rows(tmp_path, "generator", "source") == {"all": [("real", None, "id1"), ("fake", "wav2lip", "id1")]}


@pytest.mark.parametrize(
    ("audio_file", "download_name"),
    [
        ("LA/ASVspoof2019_LA_dev/flac/a.flac", "ASVspoof2019_LA_cm_protocols"),
        ("ASVspoof2021_LA_eval/flac/a.flac", "LA-keys-full"),
        ("flac_D/a.flac", "ASVspoof5_protocols"),
        ("database/eval/con_wav/a.wav", "database_protocols"),
        ("release_in_the_wild/0.wav", "meta.csv"),
        ("FakeAVCeleb_v1.2/RealVideo-RealAudio/a.mp4", "meta_data.csv"),
    ],
)
def test_missing_labels_error_names_required_download(tmp_path, audio_file, download_name):
    with pytest.raises(AllmError, match=download_name):
        load_rows(create_files(tmp_path / "root", [audio_file]))


def test_load_dataset_reads_official_protocol_files(reference_data_directory, tmp_path):
    protocols_directory = reference_data_directory / "protocols"
    df_directory = create_files(tmp_path / "ASVspoof2021_DF_eval", ["flac/.keep"])
    shutil.copytree(protocols_directory / "asvspoof2021/keys", tmp_path / "keys")
    expected_row_counts = {
        protocols_directory / "asvspoof2019_la": {"train": 200, "validation": 200, "test": 200},
        protocols_directory / "asvspoof2021": {"test": 12},
        df_directory: {"test": 10},
        protocols_directory / "asvspoof5": {"train": 2, "validation": 7, "test": 3},
        protocols_directory / "rebuilt": {"test": 200},
        protocols_directory / "in_the_wild": {"all": 11},
        protocols_directory / "partialspoof": {"train": 5},
    }
    for directory, expected in expected_row_counts.items():
        data = load_dataset(DataOptions([str(directory)], phase="all"))
        assert data.num_rows == expected
        for rows in data.values():
            assert all(rows["speaker"][:])
