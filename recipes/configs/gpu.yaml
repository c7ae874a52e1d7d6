# For one or more GPUs: the hyperparameters of the cpu config with larger base models.

encoder: [facebook/wav2vec2-xls-r-300m, openai/whisper-tiny]
encoder_mode: frozen
encoder_layers: 9
audio_tokens_per_second: 1
artefacts: true
prototypes: 4096

# The first augmentation is applied to every window. The other precomputed views sample from the rest.
augment: [noise, mp3, opus, aac, g711, telephone, reverb, hum, 8bit, speed]
augment_fresh: false
augment_copies: 4

llm: Qwen/Qwen2.5-0.5B-Instruct
llm_mode: lora
grounding: compact
writer_steps: 600  # no starting chat adapter ships for this LLM

num_train_epochs: 0  # 0 selects the fewest epochs that reach 80 optimizer steps, and at least 1
per_device_train_batch_size: 16
per_device_eval_batch_size: 32
learning_rate: 1.0e-3
lr_scheduler_type: cosine
warmup_steps: 0.05
weight_decay: 0.05
dataloader_num_workers: 4
