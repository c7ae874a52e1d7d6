# The paper's LLM sizes and LoRA alpha values, with a fine-tuned Whisper encoder. No grounding.
settings: {config: paper, grounding: none, activation_checkpointing: true}
grid:
  llm: [Qwen/Qwen2.5-0.5B-Instruct, Qwen/Qwen2.5-3B-Instruct, Qwen/Qwen2.5-7B-Instruct]
cells:
  frozen LLM: {llm_mode: frozen}
  LoRA alpha 16: {lora_alpha: 16, init_from: frozen LLM}
  LoRA alpha 64: {lora_alpha: 64, init_from: frozen LLM}
  LoRA alpha 128: {lora_alpha: 128, init_from: frozen LLM}
  LoRA alpha 256: {lora_alpha: 256, init_from: frozen LLM}
