# The paper's first experiment: each encoder in each mode, with a frozen LLM and then with LoRA. No grounding.
settings: {config: paper, grounding: none, lora_rank: 16, lora_alpha: 64}
grid:
  encoder: [openai/whisper-large-v3, facebook/wav2vec2-xls-r-300m, worstchan/EAT-large_epoch20_pretrain]
  encoder_mode: [frozen, weighted, finetune]
cells:
  frozen LLM: {llm_mode: frozen}
  LoRA: {llm_mode: lora, init_from: frozen LLM}
