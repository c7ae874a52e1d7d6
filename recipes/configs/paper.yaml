# The best run of "Textual Acoustic Grounding for Generalizable LLM-Based Deepfake Voice Detection" (arXiv 2608.30622).
# Every option that affects the model or its training is pinned, so that allm's defaults do not apply.
# The paper trains on ASVspoof 2019 LA in two stages: with --llm_mode frozen, then with --init_from that model.

encoder: openai/whisper-large-v3
encoder_mode: finetune
encoder_layers: all
codebooks: 4
pad_whisper: true
audio_tokens_per_second: 50
standardise: false
artefacts: false
feature_dropout: 0
prototypes: 0
auxiliary_weight: 0

llm: Qwen/Qwen2.5-0.5B-Instruct
llm_mode: lora
lora_rank: 64
lora_alpha: 256
lora_dropout: 0.05
dtype: bfloat16

grounding: full
prompt: paper
writer_steps: 0

window_seconds: 10
max_seconds: 10
balance_classes: false
augment: none
augment_fresh: true
decision: raw

num_train_epochs: 5
per_device_train_batch_size: 2
per_device_eval_batch_size: 2
gradient_accumulation_steps: 1
optim: adamw_torch_fused
learning_rate: 1.0e-5
llm_learning_rate: 1.0e-5
encoder_learning_rate: 1.0e-6
lr_scheduler_type: constant
warmup_steps: 0
weight_decay: 0.05
metric_for_best_model: loss
