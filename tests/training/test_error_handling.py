"""Failures of data loader workers and of the other processes of a run."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import get_worker_info

from allm.errors import AllmError, AudioError
from allm.training.datasets import AugmentedWindowDataset
from allm.training.error_handling import wrap_training_errors


def kill_worker(*args):
    assert get_worker_info()
    os.kill(os.getpid(), signal.SIGKILL)


def raise_audio_error(*args):
    raise AudioError("call.wav: no such file")


def fail_shared_memory_allocation(tensor):
    if get_worker_info():
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")
    return tensor


@pytest.mark.parametrize(
    ("target", "attribute", "replacement", "message"),
    [
        (AugmentedWindowDataset, "__getitem__", kill_worker, "A data-loader worker was killed."),
        (AugmentedWindowDataset, "__getitem__", raise_audio_error, "call.wav: no such file"),
        (torch.Tensor, "share_memory_", fail_shared_memory_allocation, "/dev/shm is full."),
    ],
)
def test_worker_failure_exits_with_single_line_error(
    run_cli, corpus_directory, tmp_path, monkeypatch, target, attribute, replacement, message
):
    monkeypatch.setattr(target, attribute, replacement)
    flags = ["--data", corpus_directory, "--output_dir", tmp_path, "--dataloader_num_workers", 1, "--window_seconds", 1]
    exit_code, _, stderr = run_cli("train", "--detector", "mfaan", *flags)
    assert exit_code == 2
    assert stderr.splitlines()[-1].startswith(f"error: {message}")
    assert "Traceback" not in stderr
    non_empty_files = [path.name for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]
    assert non_empty_files == ["training.yaml"]
    _, _, stderr = run_cli("detect", tmp_path, corpus_directory)
    assert "unfinished training run" in stderr


def test_wrap_training_errors_reports_exited_peer(tmp_path):
    """Create both ranks of a real gloo group in this process, and destroy rank 1."""
    store = torch.distributed.HashStore()

    def create_process_group(rank):
        options = torch.distributed.ProcessGroupGloo._Options()
        options._devices = [torch.distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        return torch.distributed.ProcessGroupGloo(store, rank, 2, options)

    with ThreadPoolExecutor(2) as pool:
        process_groups = list(pool.map(create_process_group, range(2)))
    del process_groups[1]
    with pytest.raises(AllmError, match="Another process of this run has exited"), wrap_training_errors(tmp_path):
        process_groups[0].allreduce([torch.ones(1)]).wait()
