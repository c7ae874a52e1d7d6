"""The script that each process of test_distributed.py runs: a full run, an interrupted and resumed run, and an eval."""

import os
import sys
from contextlib import suppress
from unittest.mock import patch

from transformers import Trainer

from allm.cli import main
from allm.utils.distributed import wait_for_all_processes

INTERRUPT_STEP = 5

if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
    import deepspeed

    # On a CPU, DeepSpeed would first spend a minute compiling its shared-memory transport. Without it, it uses gloo.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

root, data_directory, *flags = sys.argv[1:]
original_training_step = Trainer.training_step


def run_or_interrupt_step(trainer, *args, **kwargs):
    if trainer.state.global_step == INTERRUPT_STEP:
        raise InterruptedError
    return original_training_step(trainer, *args, **kwargs)


main(["train", *flags, "--output_dir", f"{root}/uninterrupted"])
with patch.object(Trainer, "training_step", run_or_interrupt_step), suppress(InterruptedError):
    main(["train", *flags, "--output_dir", f"{root}/resumed"])
wait_for_all_processes()
main(["train", *flags, "--output_dir", f"{root}/resumed"])
wait_for_all_processes()
eval_flags = ["--data", data_directory, "--output_dir", f"{root}/eval", "--dtype", "float32"]
sys.exit(main(["eval", f"{root}/resumed", *eval_flags]))
