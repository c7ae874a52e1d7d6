# The paper's neural codecs as frozen encoders. No grounding.
settings: {config: paper, grounding: none, encoder_mode: frozen, lora_rank: 16, lora_alpha: 64}
grid:
  encoder: [descript/dac_16khz, fnlp/SpeechTokenizer]
  codebooks: [4, 6]
cells:
  frozen LLM: {llm_mode: frozen}
  LoRA: {llm_mode: lora, init_from: frozen LLM}
