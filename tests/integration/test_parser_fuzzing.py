"""For any mutation of a file or a flag, its parser returns a consistent result or raises `AllmError`."""

import random
from contextlib import suppress
from itertools import chain

import numpy as np
import pytest

from allm import AllmError
from allm.data.corpora.fakeavceleb import read_fakeavceleb
from allm.data.corpora.mlaad import read_mlaad
from allm.data.filters import apply_filters, parse_filters
from allm.data.options import DataOptions
from allm.data.parsing import parse_label_map
from allm.data.readers.manifest import read_manifest
from allm.data.rows import build_dataset, iter_trials
from allm.eval.score_files import build_trial_key, join_scores, read_key_file, read_score_file
from allm.eval.verifiers import load_verifier
from allm.grounding.prompt import Prompt
from allm.recipes import CONFIG_DIRECTORY
from allm.recipes.sweep_config import load_sweep
from allm.training.arguments import parse_training_arguments

MUTATION_COUNT = 150
FUZZ_TOKENS = [
    *",;|\"'\n\r\t {}[]:-#&*!?%=~\\/.09eé²\0\xa0\ufeff\u2028",
    *("", "- ", ": ", "\n  ", "null", "nan", "-1", "1e999", "9" * 5000, "[]", "{}", "\\ud800", "!!set ", "!!binary "),
]


def generate_mutations(text, count):
    """Yield `count` copies of `text`, each with one to three insertions or replacements."""
    rng = random.Random(0)
    for _ in range(count):
        mutated = text
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(mutated) + 1)
            substring_start = rng.randrange(len(text))
            token = rng.choice(FUZZ_TOKENS)
            substring = text[substring_start : substring_start + rng.randint(1, 30)]
            insertion = rng.choice([token, token, token, token, substring])
            deleted_length = rng.choice([0, 1, 1, 4, 12])
            mutated = mutated[:offset] + insertion + mutated[offset + deleted_length :]
        yield mutated


def check_manifest(path):
    for trial in iter_trials(build_dataset(read_manifest(path), {})):
        assert trial.label in ("real", "fake")
        assert 0 <= trial.audio.start < (trial.audio.end or np.inf)


def check_score_file(path):
    table = read_score_file(path)
    key = build_trial_key(table, None, "eval")
    scores, _ = join_scores(table, key)
    assert np.isfinite(scores).sum() == len(key.is_real)


def check_key_file(path):
    key = build_trial_key(read_key_file(path), None, "eval")
    assert len(set(key.ids)) == len(key.is_real) > 0


def check_verifier_file(path):
    assert np.isfinite(load_verifier(str(path)).costs).all()


def check_mlaad_metadata(path):
    assert all(len(build_dataset(table, {})) for table in read_mlaad(path.parents[3], DataOptions()))


def check_fakeavceleb_metadata(path):
    (path.parent / "RealVideo-RealAudio").mkdir(exist_ok=True)
    (table,) = read_fakeavceleb(path.parent, DataOptions())
    assert build_dataset(table, {})["label"][:] == ["fake"] * len(table)


def check_training_config(path):
    args = parse_training_arguments(["--config", str(path)], CONFIG_DIRECTORY).training_args
    assert 0 <= args.learning_rate < np.inf
    assert args.per_device_train_batch_size > 0


def check_sweep_config(path):
    for sweep_run in chain.from_iterable(load_sweep(str(path))):
        assert all(isinstance(argument, str) for argument in sweep_run.build_argv([]))
        assert not (path.parent / sweep_run.directory_name).exists()


def check_prompt_file(path):
    prompt = Prompt.load(str(path), True)
    grounding_text = prompt.render_grounding("full", {"egemaps": np.ones(88)}, {}, 0)
    assert (prompt.system + prompt.user + grounding_text).count("{audio}") == 1


SEED_FILES = [
    (
        check_manifest,
        "a.csv",
        'path,label,start,duration,channel,x\n"a b.wav",real,1.5,0:02,left,1\nb.wav,fake,,,0,2\n',
    ),
    (
        check_manifest,
        "a.json",
        '[{"path": "a.wav", "label": "real", "start": 1, "end": 2.5}, {"path": "b", "label": "fake"}]',
    ),
    (check_score_file, "a.tsv", "file\tlabel\tscore\na\treal\t1.5\nb\tfake\t-2\n"),
    (check_score_file, "a.csv", 'a,-,bonafide,"1,5"\nb,A07,spoof,-2\n'),
    (check_key_file, "a.txt", "S a alaw tx A07 spoof notrim eval\nS b none - bonafide bonafide notrim eval\n"),
    (check_key_file, "a.csv", "a;real\nb;fake\n"),
    (check_verifier_file, "a.txt", "a target 3\na target 4\nb nontarget -1\nb nontarget 3.5\nc spoof 5\n"),
    (
        check_mlaad_metadata,
        "fake/en/a/meta.csv",
        "original_file|path|language|transcript\nen_US/a.wav|./fake/en/a/1.wav|en|Hi\n",
    ),
    (
        check_fakeavceleb_metadata,
        "meta_data.csv",
        "source,path,\nid1,-,-,rtvc,B,RealVideo-FakeAudio,x,men,1.mp4,Celeb/id1\n",
    ),
    (
        check_training_config,
        "a.yaml",
        "learning_rate: 1e-3\naugment: [mp3]\nper_device_train_batch_size: 4\noptim_args: {a: 1}\n",
    ),
    (
        check_sweep_config,
        "a.yaml",
        "settings: {a: {b: 1}}\ngrid:\n  seed: [1, 2]\ncells:\n  one: {c: [d]}\n  two: {init_from: one}\n",
    ),
    (check_prompt_file, "a.yaml", 'system: Hi\nuser: "{grounding}{audio}"\nnames: {loudness_sma3_amean: [a, b]}\n'),
]
SLOW_CHECKS = (check_training_config, check_prompt_file)


@pytest.mark.parametrize(
    ("check_file", "file_name", "text"),
    SEED_FILES,
    ids=[f"{check_file.__name__}-{file_name}" for check_file, file_name, _ in SEED_FILES],
)
def test_fuzzed_file_parses_or_raises_allm_error(tmp_path, check_file, file_name, text):
    path = tmp_path / file_name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    check_file(path)
    mutation_count = MUTATION_COUNT // 3 if check_file in SLOW_CHECKS else MUTATION_COUNT
    for mutated_text in generate_mutations(text, mutation_count):
        path.write_bytes(mutated_text.encode())
        with suppress(AllmError):
            check_file(path)


def test_fuzzed_filter_parses_or_raises_allm_error(tmp_path):
    (tmp_path / "a.csv").write_text("path,label,speaker,start\na,real,ann,1\nb,fake,bob,\nc,fake,,2\n")
    rows = build_dataset(read_manifest(tmp_path / "a.csv"), {})
    for expression in generate_mutations("speaker!=ann,", MUTATION_COUNT):
        with suppress(AllmError):
            assert 0 < len(apply_filters(rows, parse_filters([expression]), "a.csv")) <= 3


def test_fuzzed_label_map_parses_or_raises_allm_error():
    for text in generate_mutations("0=real,1=spoof", MUTATION_COUNT):
        with suppress(AllmError):
            assert set(parse_label_map(text).values()) <= {"real", "fake"}
