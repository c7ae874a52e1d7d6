"""Measure how much an audio LLM's calibrated scores change with the optimized forward pass, the batch and the dtype.

    python -m allm.eval.bench.precision MODEL [--data D] [--clips 32]

The first window of each validation clip is used.
"""

from itertools import batched

import numpy as np
import torch
from torch import Tensor

from allm.audio import AudioLike
from allm.audio.constants import SAMPLING_RATE
from allm.audio_llm.detector import AudioLLMDetector
from allm.errors import AllmError
from allm.eval.bench.inputs import sample_first_windows
from allm.eval.bench.runner import create_parser, load_model, print_rows, run_main
from allm.model.loading import load_model_and_processor
from allm.model.modeling import AllmModel
from allm.model.processing import AllmProcessor


def compute_reference_score_and_loss(
    model: AllmModel, processor: AllmProcessor, audio: AudioLike, is_real: bool = True
) -> tuple[Tensor, Tensor]:
    """Compute one clip's raw score and loss without optimizations. `model.llm` must use stock attention."""
    inputs = processor(audio).to(model.device)
    (audio_embeddings,), _ = model.projector(model.encode_audio(list(inputs.audio)), inputs.get("artefacts"))
    input_ids = inputs.input_ids[0]
    real_ids, fake_ids = model.config.answer_ids["real"], model.config.answer_ids["fake"]
    target_ids = input_ids.new_tensor(real_ids if is_real else fake_ids)
    audio_index = input_ids.tolist().index(model.config.audio_token_id)
    embedding = model.get_input_embeddings()
    prompt_parts = [embedding(input_ids[:audio_index]), audio_embeddings, embedding(input_ids[audio_index + 1 :])]
    inputs_embeds = torch.cat([*prompt_parts, embedding(target_ids)])
    logits = model.llm(inputs_embeds=inputs_embeds[None], use_cache=False).logits[0, -len(target_ids) - 1 : -1]

    # The score is read at the first token in which the two answers differ.
    index = [real_id == fake_id for real_id, fake_id in zip(real_ids, fake_ids, strict=False)].index(False)
    score = logits[index, real_ids[index]] - logits[index, fake_ids[index]]
    return score, torch.nn.functional.cross_entropy(logits, target_ids, reduction="sum")


@torch.no_grad()
def _compute_reference_scores(detector: AudioLLMDetector, waveforms: list[np.ndarray]) -> list[float]:
    """Reload the stored weights in float32 with LoRA unmerged, and score each waveform."""
    model, processor = load_model_and_processor(detector.folder, torch.float32, keep_lora=True)
    model.to(detector.model.device).eval().llm.set_attn_implementation("eager")
    audios = [(waveform, SAMPLING_RATE) for waveform in waveforms]
    return [float(compute_reference_score_and_loss(model, processor, audio)[0]) for audio in audios]


def _score_in_batches(detector: AudioLLMDetector, waveforms: list[np.ndarray], batch_size: int) -> np.ndarray:
    batches = batched(waveforms, batch_size, strict=False)
    return np.concatenate([detector.score_windows(list(batch)) for batch in batches])


def main(argv: list[str] | None = None) -> None:
    args = create_parser(__doc__, model_help="an audio LLM", clip_count=32).parse_args(argv)
    float32_detector = load_model(args.model, AudioLLMDetector, "float32")
    if not float32_detector.model.llm:
        raise AllmError(f"This benchmark needs a model with an LLM, but {args.model} has none.")
    bfloat16_detector = load_model(args.model, AudioLLMDetector, "bfloat16")
    waveforms = sample_first_windows(float32_detector, args)
    float32_scores = _score_in_batches(float32_detector, waveforms, float32_detector.batch_size)
    bfloat16_scores = _score_in_batches(bfloat16_detector, waveforms, bfloat16_detector.batch_size)
    reference_scores = _compute_reference_scores(float32_detector, waveforms)
    differences = {
        "optimized and reference forward pass, in float32": float32_scores - reference_scores,
        "alone and in a batch, in float32": float32_scores - _score_in_batches(float32_detector, waveforms, 1),
        "alone and in a batch, in bfloat16": bfloat16_scores - _score_in_batches(bfloat16_detector, waveforms, 1),
        "bfloat16 and float32": bfloat16_scores - float32_scores,
    }
    rows = []
    for title, raw_differences in differences.items():
        magnitudes = np.abs(float32_detector.config.calibration.scale * raw_differences)
        rows.append((title, f"{np.median(magnitudes):.2g}", f"{magnitudes.max():.2g}"))
    print_rows([f"score difference over {len(waveforms)} clips, between", "median", "maximum"], rows)


if __name__ == "__main__":
    run_main(main)
