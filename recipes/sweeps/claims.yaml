# Ablations of the paper's claims, one variable at a time, small enough for a laptop.
settings:
  config: cpu
  augment: none
  per_device_train_batch_size: 8
  eval_strategy: "no"
  save_strategy: "no"
  writer_steps: 0
cells:
  # As in the paper, Whisper's output is the LLM's only audio input.
  Whisper: &whisper {encoder: openai/whisper-tiny, artefacts: false, prototypes: 0, num_train_epochs: 1}
  Whisper, no grounding: {<<: *whisper, grounding: none}
  Whisper, frozen LLM: {<<: *whisper, llm_mode: frozen}
  Whisper, weighted: {<<: *whisper, encoder_mode: weighted}
  Whisper, fine-tuned: {<<: *whisper, encoder_mode: finetune}
  Whisper, no LLM: {<<: *whisper, llm: none}
  # With both encoders, the artefact features and the kernel ridge regression.
  ours: &ours {max_steps: 60}
  ours, frozen LLM: {<<: *ours, llm_mode: frozen}
  ours, frozen LLM, no grounding: {<<: *ours, llm_mode: frozen, grounding: none}
  ours, frozen LLM, full grounding: {<<: *ours, llm_mode: frozen, grounding: full}
  ours, no LLM: {<<: *ours, llm: none}
