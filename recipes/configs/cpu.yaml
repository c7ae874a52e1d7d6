# For a laptop: small base models, a frozen encoder whose output is cached, and about 30 tokens a window.

encoder: [facebook/wav2vec2-base-960h, openai/whisper-tiny]
encoder_mode: frozen
encoder_layers: 3
audio_tokens_per_second: 1
artefacts: true
prototypes: 4096

augment: [noise, mp3, opus, aac, g711, telephone, reverb, hum, 8bit, speed]  # every window gets the first
augment_fresh: false
augment_copies: 4

llm: HuggingFaceTB/SmolLM2-135M-Instruct
llm_mode: lora
grounding: compact

num_train_epochs: 0  # as many as make 80 steps, and at least one
per_device_train_batch_size: 16
per_device_eval_batch_size: 16
learning_rate: 1.0e-3
lr_scheduler_type: cosine
warmup_steps: 0.05
weight_decay: 0.05
